"""A JSON schema in the terms that an engine's grammar holds."""
