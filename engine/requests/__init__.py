"""Open requests: prompts on their way in, and text on its way out."""
