#pragma once

// MXFP4: blocks of 32 four-bit floats, two to a byte with the low nibble first, and an exponent byte each.

#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace tonic {

constexpr int kMxBlock = 32;

// Bit 3 is the sign, and the magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
TONIC_PORTABLE float fp4_value(uint32_t code) {
  const float magnitude = static_cast<float>((0xc8643210U >> (4 * (code & 7U))) & 0xfU) / 2;
  return (code & 8U) != 0 ? -magnitude : magnitude;
}

// 2^(exponent - 127)
TONIC_PORTABLE float mx_scale(uint8_t exponent) { return std::bit_cast<float>(uint32_t{exponent} << 23); }

// Up to this exponent every value is finite in bf16. Exponent zero, for values below 4e-38, reads as zero.
constexpr uint8_t kMaxMxExponent = 252;

}  // namespace tonic
