# Ablation: an inverse relation is its phrase with "inverse" in front.
method: kermit
kermit:
  llm_inverses: false
