#pragma once

// What a decoder computes, layer by layer. A spec holds no family names and no kernel limits.

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "spec/drafter_spec.h"
#include "spec/rotary.h"

namespace tonic {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

enum class NormKind : uint8_t {
  rms,         // With a gain.
  offset_rms,  // The same, but what is stored is the gain less one.
  layer,       // Subtracts the mean first; with a gain and a bias.
  bare_layer,  // The same with no parameters.
};

// Where a block's norm sits.
enum class NormPlacement : uint8_t {
  pre,   // x + block(norm(x))
  post,  // x + norm(block(x))
  both,  // x + norm(block(norm(x)))
};

// An RMS norm on queries and keys. The heads of a `per_head` norm share one gain.
enum class QkNorm : uint8_t { none, whole_projection, per_head };

// Multiplies the query at a position by 1 + rate * ln(1 + floor(position / period)).
struct QueryGrowth {
  double rate = 0;
  int64_t period = 1;

  bool operator==(const QueryGrowth&) const = default;
};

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

  std::optional<double> scale;  // Of the scores, in place of 1 / sqrt(head_dim).
  QueryGrowth query_growth;
  bool output_gate = false;  // Each head's query is followed by a gate, whose sigmoid scales its output.
  bool normalises_values = false;  // By an RMS norm on each head, with no gain.
  bool keys_are_values = false;    // One projection gives both, before any norm.
  std::optional<int> kv_source;    // An earlier layer whose keys and values it reads, having none of its own.
  bool sees_block = false;         // In a block drafter: the rows of a block see the later ones too.

  bool operator==(const AttentionSpec&) const = default;
};

// Gated DeltaNet, a linear attention whose past is a matrix of fixed size for each value head. Consecutive
// value heads share a key head. ops/delta_net.h has the arithmetic.
struct DeltaNetSpec {
  static constexpr int64_t kMaxTaps = 4;

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = kMaxTaps;  // Of the convolution.
  double max_strength = 1;  // Of a token's write.
  double norm_eps = 1e-6;
  bool interleaved = false;  // The projections' outputs come a key head at a time.

  bool operator==(const DeltaNetSpec&) const = default;
};

// What lets a token see the tokens before it.
using MixerSpec = std::variant<AttentionSpec, DeltaNetSpec>;

// With g = min(gate, limit):  g * sigmoid(slope * g + cubic * g^3) * (clamp(up, -limit, limit) + shift)
// The defaults are SwiGLU.
struct GluSpec {
  double slope = 1;
  double limit = kUnlimited;
  double shift = 0;
  double cubic = 0;

  bool operator==(const GluSpec&) const = default;
};

// Its gate goes through GELU's tanh form. The slope is sqrt(8 / pi).
constexpr GluSpec kGeGlu{.slope = 1.5957691216057308, .cubic = 0.044715 * 1.5957691216057308};

// Each token goes to the `active` experts that a softmax over the router's logits likes best, and takes the
// sum of their outputs weighted by those probabilities.
struct RouterSpec {
  int64_t experts = 0;
  int64_t active = 0;
  bool renormalise = true;  // The chosen experts' weights are scaled to sum to one.
  bool bias = false;

  bool operator==(const RouterSpec&) const = default;
};

// A dense network that every token takes, beside its experts.
struct SharedExpertSpec {
  enum class Join : uint8_t {
    gated,       // experts(x) + sigmoid(gate . x) * shared(x)
    normalised,  // Each branch has a norm before and after it, as has the router, and each expert a scale.
  };

  int64_t intermediate = 0;
  Join join = Join::gated;

  bool operator==(const SharedExpertSpec&) const = default;
};

enum class Activation : uint8_t {
  glu,        // down(glu(gate(x), up(x)))
  gelu_tanh,  // down(gelu(up(x)))
};

struct FeedForwardSpec {
  int64_t intermediate = 0;  // Of each expert, if there is a router.
  Activation activation = Activation::glu;
  GluSpec glu;
  bool bias = false;
  std::optional<RouterSpec> router;
  std::optional<SharedExpertSpec> shared;

  bool operator==(const FeedForwardSpec&) const = default;
};

struct LayerSpec {
  NormPlacement norm_placement = NormPlacement::pre;
  MixerSpec mixer;
  FeedForwardSpec feed_forward;
  bool scales_result = false;  // By a number that is stored with the weights, but is not trained.

  bool attends() const { return std::holds_alternative<AttentionSpec>(mixer); }
  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }
  const AttentionSpec& attention() const { return std::get<AttentionSpec>(mixer); }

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

  // A table of positions is added to the embedding.
  bool learned_positions = false;

  // These two matter only in training. Looking the padding token up gives its embedding no gradient.
  std::optional<int32_t> padding_token;

  // The weight of the loss that spreads tokens over the experts: experts x sum(f[e] * p[e]), where f is how
  // often a token picks expert e and p its mean probability, both pooled over all routed layers.
  double balancing_weight = 0;

  double embedding_scale = 1;
  double residual_scale = 1;  // Of each block's output.
  double logit_scale = 1;
  double logit_cap = kUnlimited;  // A logit becomes cap * tanh(logit / cap).

  // Unless zero, a token has a further embedding of this width for each layer. It is a row of a second table
  // plus a projection of the first embedding, and it gates a third block at the layer's end.
  int64_t layer_input_width = 0;

  std::optional<DrafterSpec> drafter;

  bool is_centered() const { return norm_kind == NormKind::layer || norm_kind == NormKind::bare_layer; }
  float gain_offset() const { return norm_kind == NormKind::offset_rms ? 1 : 0; }
  bool is_recurrent() const;

  // What to open it for unless asked for more: the context, or less where more would change its arithmetic.
  int64_t usual_context() const;

  bool operator==(const ModelSpec&) const = default;
};

// Those of the layers that attend, of which a valid spec has at least one.
std::vector<std::reference_wrapper<AttentionSpec>> attentions_of(ModelSpec& spec);
std::vector<std::reference_wrapper<const AttentionSpec>> attentions_of(const ModelSpec& spec);

// Throws an Error that names the first impossible field.
void validate(const ModelSpec& spec);

}  // namespace tonic
