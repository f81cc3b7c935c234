version: 1
preset: tiny

model:
  vocab_size: 320
  hidden_size: 16
  intermediate_size: 32
  num_hidden_layers: 1
  num_attention_heads: 2
  num_key_value_heads: 1
  max_position_embeddings: 192
  tie_word_embeddings: true

training:
  steps: 60
  seq_len: 48
  lr: 1e-2
