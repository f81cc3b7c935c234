#pragma once

#include <string>

#include "checkpoint/write_model.h"
#include "eval.h"

namespace tonic {

struct ExportOptions {
  std::string checkpoint;
  std::string output_dir;
  std::string quantize;  // "fp8", "fp8-block", or empty for bf16.
  int64_t shard_bytes = kDefaultShardBytes;
  EvalOptions scoring;  // Nothing is scored unless it has data.
};

void run_export(const ExportOptions& options);

}  // namespace tonic
