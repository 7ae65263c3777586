"""The HTTP clients. `exchanges` holds the protocol without I/O; `blocking` and `asynchronous` only drive it."""
