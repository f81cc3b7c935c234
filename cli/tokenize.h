#pragma once

#include <string>

namespace tonic {

struct TokenizeOptions {
  std::string model;
  bool chat = false;
  bool allow_special = false;
};

void run_tokenize(const TokenizeOptions& options);

}  // namespace tonic
