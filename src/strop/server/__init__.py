"""The OpenAI- and vLLM-compatible HTTP API."""
