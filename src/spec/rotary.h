#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace tonic {

// Ways to stretch a model past the context that it was trained on, each by slowing its rotations.

// Slows every rotation by `factor`.
struct LinearScaling {
  double factor = 1;

  bool operator==(const LinearScaling&) const = default;
};

// Slows the rotations that make fewer than `low_turns` turns over the original context, keeps those that make
// more than `high_turns`, and blends linearly in the number of turns between.
struct Llama3Scaling {
  double factor = 1;
  double original_context = 1;
  double low_turns = 1;
  double high_turns = 4;

  bool operator==(const Llama3Scaling&) const = default;
};

// The same, but blending linearly in the pair's index, and with cosines and sines multiplied by `amplitude`.
struct YarnScaling {
  double factor = 1;
  double original_context = 1;
  double low_turns = 1;
  double high_turns = 32;
  bool truncate = true;  // The blend starts and ends at whole indices.
  double amplitude = 1;

  bool operator==(const YarnScaling&) const = default;
};

// LongRoPE slows each pair by a factor of its own. A model that is opened for more than its original context
// takes the long factors, at every position, so that a token's logits do not depend on what follows it.
struct LongScaling {
  std::vector<double> short_factors;
  std::vector<double> long_factors;
  int64_t original_context = 1;
  double amplitude = 1;

  bool operator==(const LongScaling&) const = default;
};

// Within the first `width` elements of a head, rotates element i with element i + width / 2 by
// position x theta^(-2i / width).
struct RotarySpec {
  double theta = 10000;
  std::variant<std::monostate, LinearScaling, Llama3Scaling, YarnScaling, LongScaling> scaling;
  double head_share = 1;     // The width, as a share of the head.
  double turning_share = 1;  // Of the pairs, from the first on. The others stand still.

  int64_t width(int64_t head_dim) const { return static_cast<int64_t>(head_dim * head_share); }

  bool operator==(const RotarySpec&) const = default;
};

// For attention that is told nothing of positions.
inline RotarySpec no_rotation() { return {.turning_share = 0}; }

// Radians per position for each pair, after any scaling, in a model that is opened for `context` tokens.
std::vector<double> rotary_frequencies(const RotarySpec& rotary, int64_t head_dim, int64_t context = 0);

double rotary_amplitude(const RotarySpec& rotary);

}  // namespace tonic
