#pragma once

#include <bit>
#include <cstdint>

#include "core/random.h"

namespace tonic {

// Rounds one element's optimizer state to bf16, away from zero with the probability that makes each value
// right on average. So changes of far less than a unit in the last place still add up. The draws are a
// function of the step's seed and the element's index, and there is nothing to save.
class StochasticRounding {
 public:
  enum Part : uint8_t { master, first, second };

  TONIC_PORTABLE StochasticRounding(const Random& step, int64_t element) : draws_(step.bits(element)) {}

  TONIC_PORTABLE float operator()(float value, Part part) const {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    const auto noise = static_cast<uint16_t>(draws_ >> (16 * part));
    return is_nan ? value : std::bit_cast<float>((bits + noise) & 0xffff0000U);
  }

 private:
  uint64_t draws_;
};

}  // namespace tonic
