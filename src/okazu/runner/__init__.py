"""Runs the engines: routing by name, the queue, the adapter-aware scheduler, supervision."""
