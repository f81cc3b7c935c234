find_package(yaml-cpp REQUIRED)

# The target gained its namespace in yaml-cpp 0.8.
tonic_layer(train
  SOURCES objective/built_in_rewards.cpp objective/next_token.cpp objective/objective.cpp objective/on_policy.cpp
          objective/policy_update.cpp objective/preference.cpp objective/reward.cpp objective/reward_command.cpp
          report/chart.cpp report/progress.cpp report/report.cpp report/run_log.cpp report/step_record.cpp
          report/tensorboard.cpp
          run/chat_tokens.cpp run/checksums.cpp run/data_parallel.cpp run/definition.cpp run/folder.cpp run/job.cpp
          run/recipe.cpp run/samples.cpp run/schedule.cpp run/settings.cpp run/state.cpp run/training_run.cpp
          step/comparer.cpp step/exchanges.cpp step/fitting.cpp step/loss_batch.cpp step/method.cpp step/muon.cpp
          step/optimizer.cpp step/rollout.cpp step/scorer.cpp step/shared_prompts.cpp step/trainer.cpp
  USES checkpoint data engine
  PRIVATE $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
