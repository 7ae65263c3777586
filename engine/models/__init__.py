"""Checkpoints: finding, describing, loading and running them."""
