tonic_layer(checkpoint
  SOURCES centered_tables.cpp checkpoint.cpp config_reader.cpp model_config.cpp nan_check.cpp part_reader.cpp
          presets.cpp regrouping.cpp safetensors.cpp staged_folder.cpp stored_part.cpp watched_file.cpp write_model.cpp
          families/dense.cpp families/drafters.cpp families/family.cpp families/fused.cpp families/gemma.cpp
          families/hybrid.cpp families/moe.cpp families/multimodal.cpp families/rotary_fields.cpp families/shared_fields.cpp
          gguf/architectures.cpp gguf/blocks.cpp gguf/file.cpp gguf/keys.cpp gguf/model.cpp gguf/tensors.cpp
          gguf/vocabulary.cpp gguf/write_gguf.cpp gguf/written_blocks.cpp
          quantized/schemes.cpp quantized/stored_levels.cpp
          peft/adapter.cpp peft/adapter_options.cpp peft/trained_adapter.cpp
  USES model text)
