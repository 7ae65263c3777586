"""The `shared` transport: one engine process for a host and a configuration, reached over a Unix socket."""
