# The KERMIT paper's settings for WN18RR.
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
  temperature: 0.03
  margin: 0.02
  answers_per_query: 1
  hops: 5
  hop_bonus: 0.05
  training:
    epochs: 65
    batch_size: 1024
    learning_rate: 8.0e-5
