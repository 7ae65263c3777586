"""The wire formats, one folder each."""
