"""The one loop that batches requests, and the worker that it drives."""
