"""`headrace serve`: an app of its own under gunicorn."""
