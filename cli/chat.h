#pragma once

#include <string>

#include "generate.h"

namespace tonic {

struct ChatCommandOptions {
  std::string model;
  DeviceOptions device;
  std::string system;
  bool allow_special_tokens = false;
  int64_t max_tokens = 1024;
  int64_t context = 0;
  std::string generation_config = "auto";
  SamplingOverrides sampling;
};

// Takes each line of standard input as a user's turn, until it ends.
void run_chat(const ChatCommandOptions& options);

}  // namespace tonic
