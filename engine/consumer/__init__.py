"""An engine that takes its work from Redis."""
