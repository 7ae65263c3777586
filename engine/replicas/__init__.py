"""Placing requests on replicas, and keeping each replica's workers alive."""
