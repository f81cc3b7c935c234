#pragma once

#include <map>
#include <string>

#include "data/data_spec.h"
#include "runtime/device.h"
#include "train/run/training_run.h"

namespace tonic {

struct TrainOptions {
  std::string config;
  std::string arch;
  std::string tokenizer;
  std::string model;
  std::string teacher;
  RewardSpecs rewards;
  DataSpec data;
  std::string chat_template;  // A file.
  std::string output_dir;

  // The text of each setting's flag that was given, by the setting's name.
  std::map<std::string, std::string, std::less<>> settings;

  DeviceOptions device{.ranks = 0};
};

// For a caller that takes the steps itself: the options' model and settings, with no data and no folder.
TrainingJob custom_job(const TrainOptions& options, const DeviceInfo& device);

// Every rank calls this, to start the run or to resume it. Only the leader has an outcome.
std::optional<TrainingOutcome> train(const TrainOptions& options, const Ranks& ranks, StopRequests& stops);

}  // namespace tonic
