"""/status, /metrics and the page."""
