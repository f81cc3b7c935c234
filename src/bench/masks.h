#pragma once

#include <string>

namespace tonic {

struct MaskBenchOptions {
  std::string model;
  std::string json_schema;  // A file.
  bool json = false;
};

// Times the token masks along each of the schema's `examples`.
void run_mask_bench(const MaskBenchOptions& options);

}  // namespace tonic
