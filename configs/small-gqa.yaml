# `small` as a Llama with grouped-query attention, which cuts its KV cache to a third, on longer sequences.
version: 1
preset: small
arch: llama

model:
  num_key_value_heads: 4
  rope_theta: 100000

training:
  batch_size: 32
  seq_len: 2048
