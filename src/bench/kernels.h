#pragma once

#include <string>

#include "bench/op_table.h"
#include "runtime/device.h"

namespace tonic {

struct BenchKernelsOptions {
  std::string only;
  bool json = false;
  DeviceOptions device;
};

// Times the model's own ops on random data, each with the gradient op that its backward rule gives.
void run_bench_kernels(const BenchKernelsOptions& options);

// Times a long addition and a large square product. With fp8, that is in bf16 too.
Ceilings measure_ceilings(Backend& backend, DType dtype);

}  // namespace tonic
