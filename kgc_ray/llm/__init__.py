"""LLM back ends and their response cache."""
