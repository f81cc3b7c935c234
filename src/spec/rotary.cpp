#include "spec/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tonic {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Where `x` lies between `from` and `to`, from 0 to 1.
double ramp(double x, double from, double to) { return std::clamp((x - from) / (to - from), 0.0, 1.0); }

// What the scaling multiplies one pair's frequency by.
double slowdown(const RotarySpec& rotary, int64_t width, int64_t context, int64_t pair, double frequency) {
  if (const auto* linear = std::get_if<LinearScaling>(&rotary.scaling)) return 1 / linear->factor;
  if (const auto* llama = std::get_if<Llama3Scaling>(&rotary.scaling)) {
    const double turns = llama->original_context * frequency / kTurn;
    return std::lerp(1 / llama->factor, 1.0, ramp(turns, llama->low_turns, llama->high_turns));
  }
  if (const auto* yarn = std::get_if<YarnScaling>(&rotary.scaling)) {
    const auto pair_making = [&](double turns) {
      return width * std::log(yarn->original_context / (turns * kTurn)) / (2 * std::log(rotary.theta));
    };
    double first = pair_making(yarn->high_turns);
    double last = pair_making(yarn->low_turns);
    first = std::max(yarn->truncate ? std::floor(first) : first, 0.0);
    last = std::min(yarn->truncate ? std::ceil(last) : last, width - 1.0);
    if (first == last) last += 0.001;
    return std::lerp(1.0, 1 / yarn->factor, ramp(pair, first, last));
  }
  if (const auto* by_pair = std::get_if<LongScaling>(&rotary.scaling))
    return 1 / (context > by_pair->original_context ? by_pair->long_factors : by_pair->short_factors)[pair];
  return 1;
}

}  // namespace

std::vector<double> rotary_frequencies(const RotarySpec& rotary, int64_t head_dim, int64_t context) {
  const int64_t width = rotary.width(head_dim);
  std::vector<double> frequencies(width / 2);
  for (int64_t pair = 0; pair < static_cast<int64_t>(rotary.turning_share * width) / 2; ++pair) {
    const double frequency = std::pow(rotary.theta, -2.0 * pair / width);
    frequencies[pair] = frequency * slowdown(rotary, width, context, pair, frequency);
  }
  return frequencies;
}

double rotary_amplitude(const RotarySpec& rotary) {
  if (const auto* by_pair = std::get_if<LongScaling>(&rotary.scaling)) return by_pair->amplitude;
  const auto* yarn = std::get_if<YarnScaling>(&rotary.scaling);
  return yarn != nullptr ? yarn->amplitude : 1;
}

}  // namespace tonic
