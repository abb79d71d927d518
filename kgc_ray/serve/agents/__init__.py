"""The Model Context Protocol server, which gives an LLM agent read-only tools on a trained model."""
