"""The engines: how each is chosen, installed, started and spoken to."""
