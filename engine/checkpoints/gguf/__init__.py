"""GGUF files, read into the same descriptions as a folder in transformers' layout."""
