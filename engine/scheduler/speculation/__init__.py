"""Guessing tokens ahead, so that one step can confirm several. A guess never changes an answer."""
