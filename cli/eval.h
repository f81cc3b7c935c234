#pragma once

#include <string>
#include <vector>

#include "device_flags.h"

namespace tonic {

struct EvalOptions {
  std::string model;
  std::vector<std::string> data;
  int64_t seq_len = 0;  // Zero means the model's context.
  bool json = false;
  bool logprobs = false;
  DeviceFlags device;
};

void run_eval(const EvalOptions& options);

}  // namespace tonic
