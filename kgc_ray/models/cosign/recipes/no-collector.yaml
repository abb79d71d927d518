# Ablation: rules alone choose the paths.
method: cosign
cosign:
  context: pruned
