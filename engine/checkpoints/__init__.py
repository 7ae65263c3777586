"""Finding a model's files and describing them as plain data."""
