#pragma once

#include <string>

#include "device_flags.h"

namespace tonic {

struct InspectOptions {
  std::string model;
  std::string arch;
  std::string pass = "prefill";  // Or "decode" or "train".
  int64_t batch = 1;
  int64_t seq = 0;  // Zero means the model's context, up to 1,024.
  int devices = 1;
  DeviceFlags device;
};

// Plans everything and allocates nothing, so it works for models that do not fit.
void run_inspect(const InspectOptions& options);

}  // namespace tonic
