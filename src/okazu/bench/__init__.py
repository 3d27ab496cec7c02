"""`okazu bench`: load on any OpenAI-compatible server, its figures, and their plots."""
