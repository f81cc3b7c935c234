tonic_layer(model SOURCES batch.cpp decoder.cpp fp8_projections.cpp kv_cache.cpp lora.cpp model.cpp passes.cpp serving.cpp USES spec program)
