tonic_layer(engine
  SOURCES block_pool.cpp engine_thread.cpp fair_queue.cpp generate.cpp logit_processor.cpp model_runner.cpp
          page_pool.cpp prefix_tree.cpp request.cpp runner.cpp scheduler.cpp shared_steps.cpp step_exchange.cpp
          drafts/drafter.cpp drafts/estimates.cpp drafts/lookup.cpp drafts/proposer.cpp
  USES grammar model parallel)
