"""Run vLLM as the inference server. Nothing here imports it: it often lives in another environment."""
