tonic_layer(checkpoint
  SOURCES adapter.cpp adapter_options.cpp centered_tables.cpp checkpoint.cpp config_reader.cpp dense_families.cpp
          family.cpp fused_families.cpp model_config.cpp nan_check.cpp part_reader.cpp presets.cpp
          quantization_fields.cpp rotary_fields.cpp routed_families.cpp safetensors.cpp shared_fields.cpp
          staged_folder.cpp trained_adapter.cpp watched_file.cpp write_model.cpp
  USES model text)
