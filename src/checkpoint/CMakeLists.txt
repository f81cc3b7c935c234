tonic_layer(checkpoint
  SOURCES checkpoint.cpp config_reader.cpp family.cpp model_config.cpp presets.cpp safetensors.cpp
          staged_folder.cpp write_model.cpp
  USES model)
