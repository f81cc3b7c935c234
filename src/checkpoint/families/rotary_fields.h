#pragma once

// transformers 4 spells rotary positions as `rope_theta` and `rope_scaling`, and 5 gathers both in
// `rope_parameters`. Either is read. The first is noted, because 5 converts it while 4 ignores the other.

#include "checkpoint/config_reader.h"
#include "spec/rotary.h"

namespace tonic {

RotarySpec read_rotary(ConfigReader& config, double default_theta, int64_t context);

struct RotaryByLayerType {
  RotarySpec full;
  RotarySpec sliding;
};

// For a family whose `rope_parameters` has an object per type of layer. `rope_scaling` is for full layers.
RotaryByLayerType read_rotary_by_layer_type(ConfigReader& config, double default_theta, int64_t context);

}  // namespace tonic
