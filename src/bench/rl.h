#pragma once

#include <string>

#include "runtime/device.h"

namespace tonic {

struct BenchRlOptions {
  std::string model = "small";
  std::string arch;
  int64_t batch = 64;  // Replies.
  int64_t group_size = 8;
  int64_t seq = 64;  // Tokens in a prompt.
  int64_t max_tokens = 64;
  int64_t steps = 3;
  bool json = false;
  DeviceOptions device;
};

// Times GRPO's own step on random prompts. Every reply has the full length, and random rewards give every one
// a gradient.
void run_bench_rl(const BenchRlOptions& options);

}  // namespace tonic
