#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace tonic {

// Three ways to stretch a model past the context that it was trained on, each by slowing its rotations.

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

// Rotates each head's element i with element i + head_dim / 2 by position x theta^(-2i / head_dim).
struct RotarySpec {
  double theta = 10000;
  std::variant<std::monostate, LinearScaling, Llama3Scaling, YarnScaling> scaling;

  bool operator==(const RotarySpec&) const = default;
};

// Radians per position for each of a head's pairs, after any scaling.
std::vector<double> rotary_frequencies(const RotarySpec& rotary, int64_t head_dim);

double rotary_amplitude(const RotarySpec& rotary);

}  // namespace tonic
