# Ablation: each query has one positive, as in InfoNCE.
method: kermit
kermit:
  positives: single
