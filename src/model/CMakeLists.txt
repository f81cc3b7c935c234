tonic_layer(model
  SOURCES batch.cpp cut.cpp decoder.cpp feed_forward.cpp fp8_training.cpp kv_cache.cpp mixers.cpp model.cpp passes.cpp
          position_tables.cpp serving.cpp sharding.cpp tensor_parallel.cpp
          adapter/bank.cpp adapter/lora.cpp adapter/token_rows.cpp
          drafter/emitter.cpp drafter/serving.cpp drafter/training.cpp
  USES spec program)
