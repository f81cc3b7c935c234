# The llama-8b preset with room for a long context.
version: 1
preset: llama-8b

model:
  max_position_embeddings: 32768
