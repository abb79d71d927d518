# Variant: an LLM scores the candidates, in place of the generator.
method: cosign
cosign:
  answerer: llm
