#pragma once

// The `quantization_config` of config.json.

#include <span>
#include <string>
#include <vector>

#include "checkpoint/config_reader.h"
#include "core/encoding.h"
#include "text/pattern.h"

namespace tonic {

// What the tensors themselves do not show of an FP8 weight: its blocks, and whether its activations are FP8.
class Fp8Schemes {
 public:
  Fp8Schemes() = default;

  // Refuses any method but FP8 and MXFP4.
  explicit Fp8Schemes(ConfigReader quantization);

  // For a module, such as "model.layers.3.mlp.up_proj".
  Encoding of(const std::string& module) const;

 private:
  void read_compressed_tensors(ConfigReader& quantization);

  std::vector<std::pair<Pattern, Encoding>> targeted_;
  Encoding usual_ = kFp8ByRow;
};

// For projections in kFp8ByRow, as compressed-tensors spells it, or in kFp8ByBlock, as DeepSeek-V3 does.
Json quantization_fields(const Encoding& encoding, std::span<const std::string> ignored_modules);

}  // namespace tonic
