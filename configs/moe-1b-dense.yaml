# The dense model that does the same work for a token as moe-1b.yaml.
version: 1
preset: small
arch: llama

model:
  hidden_size: 1024
  num_hidden_layers: 14
  num_attention_heads: 8
  intermediate_size: 5632
