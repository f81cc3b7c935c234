#pragma once

#include <string>

namespace tonic {

struct PushCommandOptions {
  std::string folder;
  std::string repo;
  std::string message = "Upload with Tonic";
  bool is_public = false;
  bool dry_run = false;
};

void run_push(const PushCommandOptions& options);

}  // namespace tonic
