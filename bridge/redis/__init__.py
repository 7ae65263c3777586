"""The `redis://` transport and durable jobs: callers and engines on any hosts, with Redis between them."""
