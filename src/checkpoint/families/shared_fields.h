#pragma once

// The config.json fields that several families share.

#include <functional>
#include <optional>

#include "checkpoint/config_reader.h"
#include "spec/model_spec.h"

namespace tonic {

// What a family means by a field that is absent.
struct FamilyDefaults {
  int64_t context = 2048;
  std::optional<double> norm_eps = 1e-6;  // None if the family has no such field.
  double theta = 10000;
  std::optional<int64_t> head_dim;  // Otherwise the heads share out the hidden size.
  std::optional<int32_t> padding_token;
};

// A Llama without biases, for an adapter to amend. One that reads the rotary fields itself says so.
ModelSpec read_decoder(ConfigReader& config, const FamilyDefaults& defaults, bool with_rotary = true);

// Each of these sets something on every layer.
void read_attention_bias(ConfigReader& config, ModelSpec& spec, bool fallback = false);
void read_clip(ConfigReader& config, ModelSpec& spec);
void set_qk_norm(ModelSpec& spec, QkNorm norm);
void set_window(ConfigReader& config, ModelSpec& spec, int64_t window);

// `sliding_window`, which is zero if it is null and `fallback` if it is absent.
int64_t read_window(ConfigReader& config, int64_t fallback);

// Qwen's window counts only with `use_sliding_window`.
int64_t read_switched_window(ConfigReader& config);

// Gives the window to the layers that `layer_types` names, or else to those for which slides(index) is true.
void read_layer_types(ConfigReader& config, ModelSpec& spec, int64_t window,
                      const std::function<bool(int64_t)>& slides);

}  // namespace tonic
