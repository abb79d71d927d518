# The KERMIT paper's settings for FB15k-237.
method: kermit
needs_llm: true
kermit:
  encoder: google-bert/bert-base-uncased
  dropout: 0.1
  attention_dropout: 0.1
  entity_tokens: 64
  relation_tokens: 22
  predicted_tokens: 60
  neighbours: 10
  temperature: 0.04
  margin: 0.02
  answers_per_query: 1
  hops: 2
  hop_bonus: 0.05
  training:
    epochs: 10
    batch_size: 1024
    learning_rate: 1.0e-5
