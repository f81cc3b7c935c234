#pragma once

// What a decoder computes, layer by layer. A spec holds no family names and no kernel limits.

#include <cstdint>
#include <vector>

namespace tonic {

// Where a block's RMS norm sits.
enum class NormPlacement : uint8_t {
  pre,   // x + block(norm(x))
  post,  // x + norm(block(x))
};

// An RMS norm on queries and keys, ahead of the rotation.
enum class QkNorm : uint8_t { none, whole_projection };

// Rotates each head's element i with element i + head_dim / 2 by position x theta^(-2i / head_dim).
struct RotarySpec {
  double theta = 10000;

  bool operator==(const RotarySpec&) const = default;
};

// Causal attention. Query head h reads key and value head h / (heads / kv_heads).
struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  QkNorm qk_norm = QkNorm::none;
  RotarySpec rotary;

  bool operator==(const AttentionSpec&) const = default;
};

// down(silu(gate(x)) * up(x))
struct FeedForwardSpec {
  int64_t intermediate = 0;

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
  static constexpr int64_t kMaxExtent = int64_t{1} << 24;

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t context = 0;
  double norm_eps = 1e-6;
  bool tied_head = false;
  std::vector<LayerSpec> layers;

  bool operator==(const ModelSpec&) const = default;
};

// Throws an Error that names the first impossible field.
void validate(const ModelSpec& spec);

}  // namespace tonic
