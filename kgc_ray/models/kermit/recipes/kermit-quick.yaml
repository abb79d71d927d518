# One short epoch, for a first run on a small graph.
method: kermit
kermit:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  dropout: 0.0
  entity_tokens: 16
  answers_per_query: 2
  training:
    epochs: 1
    batch_size: 256
    learning_rate: 6.0e-4
