tonic_layer(engine
  SOURCES block_pool.cpp draft_estimates.cpp drafter.cpp engine_thread.cpp fair_queue.cpp generate.cpp
          logit_processor.cpp lookup.cpp model_runner.cpp page_pool.cpp prefix_tree.cpp proposer.cpp request.cpp
          runner.cpp scheduler.cpp shared_steps.cpp step_exchange.cpp
  USES grammar model parallel)
