# KERMIT's defaults on a GPU.
kermit:
  encoder: google-bert/bert-base-uncased
  dropout: 0.1
  entity_tokens: 50
  predicted_tokens: 50
  temperature: 0.04
  training:
    epochs: 20
    batch_size: 1024
    learning_rate: 5.0e-5
