#pragma once

// What a decoder computes, layer by layer. A spec holds no family names and no kernel limits.

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "spec/rotary.h"

namespace tonic {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

enum class NormKind : uint8_t {
  rms,         // With a gain.
  layer,       // Subtracts the mean first; with a gain and a bias.
  bare_layer,  // The same with no parameters.
};

// Where a block's norm sits.
enum class NormPlacement : uint8_t {
  pre,   // x + block(norm(x))
  post,  // x + norm(block(x))
};

// An RMS norm on queries and keys. The heads of a `per_head` norm share one gain.
enum class QkNorm : uint8_t { none, whole_projection, per_head };

// Causal attention. Query head h reads key and value head h / (heads / kv_heads). Queries and keys are
// normalised, then clipped along with the values, then rotated.
struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  QkNorm qk_norm = QkNorm::none;
  RotarySpec rotary;
  double clip = kUnlimited;
  int64_t window = 0;  // A query sees this many keys, its own included. Zero means all.
  bool sinks = false;  // A learned logit for each head joins the softmax, with no value.
  bool qkv_bias = false;
  bool out_bias = false;

  bool operator==(const AttentionSpec&) const = default;
};

// With g = min(gate, limit):  g * sigmoid(slope * g) * (clamp(up, -limit, limit) + shift)
struct SwiGluSpec {
  double slope = 1;
  double limit = kUnlimited;
  double shift = 0;

  bool operator==(const SwiGluSpec&) const = default;
};

// Each token goes to the `active` experts that a softmax over the router's logits likes best, and takes the
// sum of their outputs weighted by those probabilities.
struct RouterSpec {
  int64_t experts = 0;
  int64_t active = 0;
  bool renormalise = true;  // The chosen experts' weights are scaled to sum to one.
  bool bias = false;

  bool operator==(const RouterSpec&) const = default;
};

enum class Activation : uint8_t {
  swiglu,     // down(swiglu(gate(x), up(x)))
  gelu_tanh,  // down(gelu(up(x)))
};

struct FeedForwardSpec {
  int64_t intermediate = 0;  // Of each expert, if there is a router.
  Activation activation = Activation::swiglu;
  SwiGluSpec swiglu;
  bool bias = false;
  std::optional<RouterSpec> router;

  bool operator==(const FeedForwardSpec&) const = default;
};

struct LayerSpec {
  NormPlacement norm_placement = NormPlacement::pre;
  AttentionSpec attention;
  FeedForwardSpec feed_forward;

  bool operator==(const LayerSpec&) const = default;
};

struct ModelSpec {
  // Far past any real model, and low enough that token ids, positions and widths fit 32 bits.
  static constexpr int64_t kMaxLayers = 1024;
  static constexpr int64_t kMaxExperts = 1024;
  static constexpr int64_t kMaxExtent = int64_t{1} << 24;

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t context = 0;
  double norm_eps = 1e-6;
  bool tied_head = false;
  std::vector<LayerSpec> layers;
  NormKind norm_kind = NormKind::rms;

  // A table of positions is added to the embedding, and nothing is rotated.
  bool learned_positions = false;

  // These two matter only in training. Looking the padding token up gives its embedding no gradient.
  std::optional<int32_t> padding_token;

  // The weight of the loss that spreads tokens over the experts: experts x sum(f[e] * p[e]), where f is how
  // often a token picks expert e and p its mean probability, both pooled over all routed layers.
  double balancing_weight = 0;

  bool operator==(const ModelSpec&) const = default;
};

// Throws an Error that names the first impossible field.
void validate(const ModelSpec& spec);

}  // namespace tonic
