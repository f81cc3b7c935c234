tonic_layer(runtime
  SOURCES device.cpp evaluate.cpp export.cpp generator.cpp local_paths.cpp model_card.cpp model_source.cpp prompts.cpp
          train.cpp upload.cpp
  USES backend server train)
