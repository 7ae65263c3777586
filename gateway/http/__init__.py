"""What all routes share: keys, bodies, responses, event streams and logs."""
