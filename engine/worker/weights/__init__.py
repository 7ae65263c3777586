"""Reading weights from a checkpoint, and caching them once packed."""
