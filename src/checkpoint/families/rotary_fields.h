#pragma once

// transformers 4 spells rotary positions as `rope_theta` and `rope_scaling`, and 5 gathers both in
// `rope_parameters`. Either is read. The first is noted, because 5 converts it while 4 ignores the other.

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config_reader.h"
#include "spec/rotary.h"

namespace tonic {

// What a family means by a field that is absent, and which fields it has.
struct RotaryDefaults {
  double theta = 10000;
  std::optional<double> head_share;  // None if the family always rotates whole heads.
  std::string_view scaling = "{}";   // As JSON, for a configuration that has neither spelling's object.
  bool has_long_rope = false;  // As its only scaling, with the original context among the model's own fields.
  std::vector<std::string_view> other_keys;  // Of the object, which are noted as they are.
};

RotarySpec read_rotary(ConfigReader& config, const RotaryDefaults& defaults, int64_t context);

struct RotaryByLayerType {
  RotarySpec full;
  RotarySpec sliding;
};

// For a family whose `rope_parameters` has an object per type of layer. `rope_scaling` is for full layers.
RotaryByLayerType read_rotary_by_layer_type(ConfigReader& config, const RotaryDefaults& full_defaults,
                                            double sliding_theta, int64_t context);

}  // namespace tonic
