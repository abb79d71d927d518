# COSIGN's defaults on a GPU.
cosign:
  t5: google-t5/t5-base
  t5_dropout: 0.1
  beam: 40
  kept_paths: 12
  description_tokens: 40
  paths: {budget: 32}
  collector: {layers: 6, batch_size: 64, learning_rate: 3.0e-4}
  organizer: {batch_size: 24, input_tokens: 300, passage_tokens: 60}
  generator: {epochs: 5, batch_size: 64, input_tokens: 300, learning_rate: 3.0e-4, validation_facts: 1000}
