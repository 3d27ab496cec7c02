"""The HTTP side. Each dialect translates to one request type, and from one stream of events."""
