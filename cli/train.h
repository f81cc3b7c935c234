#pragma once

#include <map>
#include <string>

#include "data/data_spec.h"
#include "device_flags.h"

namespace tonic {

struct TrainOptions {
  std::string config;
  std::string arch;
  std::string tokenizer;
  std::string model;
  DataSpec data;
  std::string chat_template;  // A file.
  std::string output_dir;

  // The text of each setting's flag that was given, by the setting's name.
  std::map<std::string_view, std::string> settings;

  DeviceFlags device{.ranks = 0};
};

// Returns the exit status, which is that of a signal if one ended the run.
int run_train(const TrainOptions& options);

}  // namespace tonic
