#pragma once

// What a model folder says about its model, in config.json and generation_config.json.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/family.h"

namespace tonic {

// How a folder stores its weights. In fp8, only projections are FP8, with one scale a row; the rest is bf16.
enum class WeightFormat : uint8_t { f32, bf16, fp8 };

struct ModelConfig {
  const Family* family = nullptr;
  ModelSpec spec;
  std::optional<int32_t> bos_id;
  std::vector<int32_t> eos_ids;

  // Only training would apply it.
  double attention_dropout = 0;

  // The text of generation_config.json, which is carried unchanged. Empty if there was none.
  std::string generation_config;
};

// The family's reading of some fields, once it has passed validate().
ModelSpec read_valid_spec(const Family& family, const ConfigReader& fields);

ModelConfig read_model_config(const Path& folder);
void write_model_config(const Path& folder, const ModelConfig& config, WeightFormat format);

}  // namespace tonic
