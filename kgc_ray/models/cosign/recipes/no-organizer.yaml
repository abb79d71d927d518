# Ablation: the generator reads the paths as they are.
method: cosign
cosign:
  organize: false
