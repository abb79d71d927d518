# Ablation: beam search may generate text that is not an entity label.
method: cosign
cosign:
  decoding: free
