# Half as wide and half as deep as `tiny`. It trains in seconds, for trying out data or a pipeline.
version: 1
preset: tiny

model:
  hidden_size: 128
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2

training:
  steps: 400
  lr: 5e-3
  optimizer: adamw # On so few tokens a step, Muon would double its time.
