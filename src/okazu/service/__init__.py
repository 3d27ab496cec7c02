"""Puts the parts together as a BentoML service."""
