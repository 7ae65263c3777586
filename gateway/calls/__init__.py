"""A request as its caller holds it, and the served model that it goes to."""
