"""Installs of the engines and the preparing tools, on first use and at pinned versions."""
