#pragma once

// The `quantization_config` of config.json.

#include <span>
#include <string>
#include <vector>

#include "checkpoint/config_reader.h"
#include "core/encoding.h"
#include "text/pattern.h"

namespace tonic {

// What the tensors themselves do not show of a quantized weight: the width of its codes, its groups, and
// whether its activations are FP8.
class QuantizationSchemes {
 public:
  QuantizationSchemes() = default;

  // Refuses, by name, any method or option that it does not know.
  explicit QuantizationSchemes(ConfigReader quantization);

  // For a module, such as "model.layers.3.mlp.up_proj". Its groups are the file's, which may be of any size.
  Encoding of(const std::string& module) const;

  // GPTQ and AWQ give their tensors the same names.
  bool is_awq() const { return is_awq_; }
  bool stores_zero_less_one() const { return stores_zero_less_one_; }

 private:
  void read_compressed_tensors(ConfigReader& quantization);
  void read_gptq(ConfigReader& quantization);
  void read_awq(ConfigReader& quantization);

  std::vector<std::pair<Pattern, Encoding>> targeted_;
  Encoding usual_ = kFp8ByRow;
  bool is_awq_ = false;
  bool stores_zero_less_one_ = false;
};

// For projections in kFp8ByBlock as DeepSeek-V3 spells it, and for those in kFp8ByRow or in integers as
// compressed-tensors does.
Json quantization_fields(const Encoding& encoding, std::span<const std::string> ignored_modules);

}  // namespace tonic
