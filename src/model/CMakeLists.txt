tonic_layer(model
  SOURCES adapter_bank.cpp batch.cpp cut.cpp decoder.cpp drafter_emitter.cpp drafter_training.cpp drafting.cpp
          feed_forward.cpp fp8_training.cpp kv_cache.cpp lora.cpp mixers.cpp model.cpp passes.cpp
          position_tables.cpp serving.cpp sharding.cpp tensor_parallel.cpp token_rows.cpp
  USES spec program)
