"""KERMIT: an LLM enriches queries, and a contrastive bi-encoder ranks the answers."""
