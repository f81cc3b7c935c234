tonic_layer(runtime
  SOURCES adapter_set.cpp calibration.cpp device.cpp device_check.cpp drafter_source.cpp evaluate.cpp export.cpp
          generator.cpp local_paths.cpp model_card.cpp model_source.cpp prompts.cpp session.cpp train.cpp upload.cpp
  USES backend check quantize server train)
