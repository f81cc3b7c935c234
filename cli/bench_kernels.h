#pragma once

#include <string>

#include "device_flags.h"

namespace tonic {

struct BenchKernelsOptions {
  std::string only;
  bool json = false;
  DeviceFlags device;
};

// Times the model's own ops on random data, each with the gradient op that its backward rule gives.
void run_bench_kernels(const BenchKernelsOptions& options);

}  // namespace tonic
