tonic_layer(engine
  SOURCES engine_thread.cpp generate.cpp model_runner.cpp request.cpp scheduler.cpp
  USES model)
