"""Immutable entries in the BentoML model store, and the lock that names the served ones."""
