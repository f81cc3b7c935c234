#pragma once

#include <string>

#include "checkpoint/write_model.h"
#include "runtime/model_card.h"

namespace tonic {

struct ExportOptions {
  std::string checkpoint;
  std::string output_dir;
  std::string quantize;  // "fp8", "fp8-block", or empty for bf16.
  int64_t shard_bytes = kDefaultShardBytes;
  EvalOptions scoring;  // Nothing is scored unless it has data.
};

struct ExportResult {
  std::string_view format;  // As a person would say it: "block FP8".
  std::string choice;       // Which of a run's checkpoints was taken and why, if there was a choice.
  std::vector<std::string> warnings;
  int64_t bytes_before;  // Of the weights.
  int64_t bytes_after = 0;
  std::optional<ExportScores> scores;
};

// The output folder appears whole or not at all.
ExportResult export_model(const ExportOptions& options);

}  // namespace tonic
