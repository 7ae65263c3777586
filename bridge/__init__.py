"""What crosses between callers and the engine, and the transports that carry it."""
