# Ablation: prompts carry no example facts.
method: kermit
needs_llm: true
enrichment:
  examples: 0
