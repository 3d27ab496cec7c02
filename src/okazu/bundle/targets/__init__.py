"""One module for each place to deploy to. Each defines TARGET, and has a row in registry.py."""
