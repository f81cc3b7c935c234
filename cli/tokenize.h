#pragma once

#include <string>

namespace tonic {

struct TokenizeOptions {
  std::string model;
  bool chat = false;
};

void run_tokenize(const TokenizeOptions& options);

}  // namespace tonic
