#pragma once

#include <cstdint>
#include <string>

#include "core/files.h"

namespace tonic {

// What a command will read of a model.
enum class Needs : uint8_t { everything, tokenizer };

// Downloads whatever the cache lacks, with progress on standard error, and returns the model's folder.
Path pull_with_progress(const std::string& repo, Needs needs);

struct PullCommandOptions {
  std::string repo;
};

void run_pull(const PullCommandOptions& options);

}  // namespace tonic
