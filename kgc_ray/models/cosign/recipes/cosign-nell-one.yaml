# The COSIGN paper's settings for NELL-One.
method: cosign
cosign:
  t5: google-t5/t5-base
  t5_dropout: 0.1
  organize: true
  decoding: constrained
  beam: 40
  kept_paths: 16
  least_chance: 0.1
  name_tokens: 45
  description_tokens: 40
  test_facts: all
  paths: {hops: 3, budget: 128}
  collector:
    examples: all
    layers: null
    corrects_rules: false
    sharpness: 20
    epochs: 50
    batch_size: 64
    learning_rate: 1.0e-3
  organizer: {examples: all, epochs: 30, batch_size: 24, input_tokens: 300, passage_tokens: 200}
  generator: {examples: all, epochs: 60, batch_size: 32, input_tokens: 350, learning_rate: 5.0e-4}
llm:
  max_tokens: 400
