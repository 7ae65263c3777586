"""The Flask side: the extension, its blueprint and the HTTP API."""
