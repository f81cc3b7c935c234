#pragma once

#include <string>

#include "runtime/device.h"

namespace tonic {

// Zero leaves a count to suit the model and the device.
struct BenchTrainOptions {
  std::string model = "small";
  std::string arch;
  int64_t batch = 0;
  int64_t seq = 0;
  int64_t micro_batch = 0;
  int64_t steps = 0;
  int64_t lora = 0;  // The rank of adapters on every projection, which are then all that is trained.
  std::string recompute = "auto";
  std::string optimizer = "adamw";
  std::string optimizer_state = "f32";
  bool json = false;
  bool profile = false;
  DeviceOptions device;
};

// Times the trainer's own step on random tokens, one sequence a row.
void run_bench_train(const BenchTrainOptions& options);

}  // namespace tonic
