#pragma once

#include <string>

#include "checkpoint/write_model.h"
#include "runtime/model_card.h"

namespace tonic {

struct ExportOptions {
  std::string checkpoint;
  std::string output_dir;
  std::string format = "safetensors";  // Or "gguf".
  std::string quantize;                // One of the format's quantizations(), or empty for bf16.
  DataSpec calibration;                // For integers. Without sources, the model writes its own.
  int64_t shard_bytes = kDefaultShardBytes;
  EvalOptions scoring;  // Nothing is scored unless it has data.
};

struct ExportResult {
  std::string format;  // As a person would say it: "block FP8".
  std::string choice;  // Which of a run's checkpoints was taken and why, if there was a choice.
  std::vector<std::string> warnings;
  int64_t bytes_before;  // Of the weights.
  int64_t bytes_after = 0;
  std::optional<ExportScores> scores;

  // Of an export in integers against the original: on the scoring data, or else on calibration text that was
  // held out.
  std::optional<ModelComparison> fidelity;
};

std::vector<std::string> quantizations(std::string_view format);

// Receives a line as each long stage begins.
using ExportProgress = std::function<void(const std::string&)>;

// The output folder appears whole or not at all.
ExportResult export_model(const ExportOptions& options, const ExportProgress& progress);

}  // namespace tonic
