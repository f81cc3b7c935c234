find_package(yaml-cpp REQUIRED)

# The target gained its namespace in yaml-cpp 0.8.
tonic_layer(train
  SOURCES loss_batch.cpp optimizer.cpp progress.cpp recipe.cpp run_folder.cpp scorer.cpp settings.cpp
          stop_signals.cpp trainer.cpp training_run.cpp
  USES checkpoint data
  PRIVATE $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
