#pragma once

// The config.json fields that several families share.

#include <functional>
#include <optional>

#include "checkpoint/families/rotary_fields.h"
#include "spec/model_spec.h"

namespace tonic {

// What a family means by a field that is absent.
struct FamilyDefaults {
  int64_t context = 2048;
  std::optional<double> norm_eps = 1e-6;                    // None if the family has no such field.
  std::optional<RotaryDefaults> rotary = RotaryDefaults{};  // None if the family reads those fields itself.
  std::optional<int64_t> head_dim;                          // Otherwise the heads share out the hidden size.
  std::optional<int32_t> padding_token;
  bool tied_head = false;
  bool is_geglu = false;

  // Configurations within those of multimodal models may leave out even these.
  std::optional<int64_t> vocabulary;
  std::optional<int64_t> heads;
  std::optional<int64_t> kv_heads;  // Otherwise as many as the heads.
  std::optional<int64_t> intermediate;
};

// A Llama without biases, for an adapter to amend.
ModelSpec read_decoder(ConfigReader& config, const FamilyDefaults& defaults);

// Each of these sets something on every layer that attends.
void read_attention_bias(ConfigReader& config, ModelSpec& spec, bool fallback = false);
void read_clip(ConfigReader& config, ModelSpec& spec);
void set_qk_norm(ModelSpec& spec, QkNorm norm);
void set_window(ConfigReader& config, ModelSpec& spec, int64_t window);

// `sliding_window`, which is zero if it is null and `fallback` if it is absent.
int64_t read_window(ConfigReader& config, int64_t fallback);

// Qwen's window counts only with `use_sliding_window`.
int64_t read_switched_window(ConfigReader& config);

// Which layers `layer_types` gives that type and not full attention, or else is_usual(index).
std::vector<bool> read_layers_of_type(ConfigReader& config, int64_t layers, const std::string& type,
                                      const std::function<bool(int64_t)>& is_usual);

// Gives the window to the layers that `layer_types` names, or else to those for which slides(index) is true.
void read_layer_types(ConfigReader& config, ModelSpec& spec, int64_t window,
                      const std::function<bool(int64_t)>& slides);

// Gives the full and the sliding layers their own.
void set_rotary(ModelSpec& spec, const RotaryByLayerType& rotary);

// Files give the number of experts under one of two names. `count_key` is the one that transformers 4 reads.
RouterSpec read_router(ConfigReader& config, const std::string& count_key, int64_t active);

// Makes the layers that Qwen's `decoder_sparse_step` and `mlp_only_layers` choose `sparse`.
void read_sparse_layers(ConfigReader& config, ModelSpec& spec, const FeedForwardSpec& sparse);

}  // namespace tonic
