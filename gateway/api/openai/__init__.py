"""OpenAI's completions, chat completions and responses, and vLLM's token routes."""
