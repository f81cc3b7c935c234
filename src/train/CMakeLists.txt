find_package(yaml-cpp REQUIRED)

# The target gained its namespace in yaml-cpp 0.8.
tonic_layer(train
  SOURCES chart.cpp chat_tokens.cpp comparer.cpp exchanges.cpp fitting.cpp loss_batch.cpp method.cpp monitor.cpp
          muon.cpp optimizer.cpp progress.cpp recipe.cpp report.cpp run_checksums.cpp run_definition.cpp
          run_folder.cpp run_log.cpp run_state.cpp samples.cpp schedule.cpp scorer.cpp settings.cpp step_record.cpp
          stop_signals.cpp team.cpp tensorboard.cpp trainer.cpp training_job.cpp training_run.cpp
  USES checkpoint data engine
  PRIVATE $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
