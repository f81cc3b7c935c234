#pragma once

// Named model shapes. A preset is a config.json without a family, so any family can take it.

#include <string>
#include <string_view>

#include "checkpoint/model_config.h"

namespace tonic {

bool is_preset(std::string_view name);

// "tiny, small, ..."
std::string preset_names();

// The family that a preset has unless another is asked for.
const Family& preset_family(std::string_view name);

// `overrides`, unless null, is an object of config.json fields from the file `origin`. Any that the family
// does not have is refused.
ModelConfig preset_config(std::string_view name, const Family& family, const Json* overrides = nullptr,
                          const std::string& origin = "the preset");

// The sizes of a DSpark drafter, as published. Its layers have its target's widths.
struct BlockDrafterSize {
  int64_t layers = 5;
  int64_t block = 7;
  int64_t markov_rank = 256;
  int64_t window = 0;
};

// It has an embedding and a head, as the published ones do.
ModelConfig block_drafter_config(const ModelSpec& target, const BlockDrafterSize& size);

}  // namespace tonic
