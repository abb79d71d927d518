# Ablation: the collector trains without its second loss.
method: cosign
cosign:
  collector: {sharpness: 0}
