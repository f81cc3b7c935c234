#pragma once

#include <bit>
#include <cstdint>

#include "core/floats.h"

namespace tonic {

// The least power of four that brings `abs_max` within FP8's range. Scaling by it is exact, and costs at most
// two of FP8's eighteen octaves. In return it seldom changes from step to step: see Cast::guess.
//
// What is not finite gives infinity, so that it reaches the gradient's norm although FP8 saturates.
TONIC_PORTABLE float tensor_scale(float abs_max) {
  constexpr uint32_t kExponent = 0x7f800000;
  constexpr uint32_t kOctave = 0x00800000;  // The exponent's bias is odd, so powers of four have this bit.
  if (std::bit_cast<uint32_t>(abs_max) >= kExponent) return std::bit_cast<float>(kExponent);
  const uint32_t rounded_up = std::bit_cast<uint32_t>(fp8_scale(abs_max)) + (kOctave - 1);
  return std::bit_cast<float>((rounded_up | kOctave) & kExponent);
}

}  // namespace tonic
