#pragma once

#include <string>

#include "data/data_spec.h"
#include "device_flags.h"

namespace tonic {

struct EvalOptions {
  std::string model;
  DataSpec data;
  int64_t limit = 0;    // Zero means every document.
  int64_t seq_len = 0;  // Zero means the model's context.
  bool json = false;
  bool logprobs = false;
  DeviceFlags device;
};

void run_eval(const EvalOptions& options);

}  // namespace tonic
