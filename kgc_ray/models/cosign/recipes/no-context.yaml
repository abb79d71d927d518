# Ablation: the generator reads the query alone.
method: cosign
cosign:
  context: none
  organize: false
