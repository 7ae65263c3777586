"""Serve a language model from Flask: any number of threads, one batching engine."""

__version__ = "0.1.0"
