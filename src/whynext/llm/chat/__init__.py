"""Chat models: an OpenAI-compatible client and a local model."""
