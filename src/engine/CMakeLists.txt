tonic_layer(engine
  SOURCES engine_thread.cpp generate.cpp model_runner.cpp page_pool.cpp prefix_tree.cpp request.cpp scheduler.cpp
          steering.cpp step_exchange.cpp
  USES grammar model)
