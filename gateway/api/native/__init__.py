"""The routes of headrace's own Python clients."""
