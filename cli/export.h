#pragma once

#include <string>

namespace tonic {

struct ExportOptions {
  std::string checkpoint;
  std::string output_dir;
  std::string quantize;  // "fp8", or empty for bf16.
};

void run_export(const ExportOptions& options);

}  // namespace tonic
