"""Prove the CUDA back end on a card and measure it, with no network, model, Flask or installation."""
