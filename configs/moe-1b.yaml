# A mixture of eight experts, two for each token: 1.1 billion parameters, of which a token uses a third.
version: 1
preset: small
arch: mixtral

model:
  hidden_size: 1024
  num_hidden_layers: 14
  num_attention_heads: 8
  intermediate_size: 2816
