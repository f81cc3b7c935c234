#pragma once

// The speed of the engine that serves requests: scheduling, uploads, the model, sampling and downloads.

#include <string>

#include "runtime/generator.h"

namespace tonic {

struct InferenceBenchOptions {
  std::string model = "small";
  std::string arch;
  DeviceOptions device;
  int64_t batch = 1;
  int64_t length = 512;     // Of each prompt, or of the context that each decode reads.
  int64_t step_tokens = 0;  // For prefill, as in EngineOptions.
  SamplingOverrides sampling{.seed = 0};
  DraftOptions draft;
  int adapters = 0;
  int64_t lora_rank = 16;
  bool json = false;
  bool profile = false;
};

void run_prefill_bench(const InferenceBenchOptions& options);
void run_decode_bench(const InferenceBenchOptions& options);

}  // namespace tonic
