#pragma once

// The narrow floating-point formats, as storage types. Arithmetic is done in float.

#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace tonic {

// bfloat16: the upper half of a float.
struct Bf16 {
  uint16_t bits;

  Bf16() = default;

  // Rounds to nearest, ties to even.
  TONIC_PORTABLE explicit Bf16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = std::bit_cast<uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = is_nan ? 0x7fff : static_cast<uint16_t>((wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16);
#endif
  }

  TONIC_PORTABLE explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// IEEE half precision: a sign, five exponent bits with bias 15 and ten mantissa bits.
struct F16 {
  uint16_t bits;

  F16() = default;

  // Rounds to nearest, ties to even.
  TONIC_PORTABLE explicit F16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7fffffffU;
    uint32_t code = magnitude > 0x7f800000U ? 0x7e00 : 0x7c00;
    if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
      // Subnormals are multiples of 2^-24, which is the unit in the last place of 0.5: the addition rounds.
      code = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
    } else if (magnitude < std::bit_cast<uint32_t>(0x1p16F)) {
      code = ((magnitude + 0xfffU + ((magnitude >> 13) & 1U)) >> 13) - ((127 - 15) << 10);
    }
    bits = static_cast<uint16_t>(code | ((wide >> 16) & 0x8000U));
#endif
  }

  TONIC_PORTABLE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t code = bits & 0x7fffU;
    float magnitude = std::bit_cast<float>((code + ((127 - 15) << 10)) << 13);
    if (code < 0x400U) magnitude = static_cast<float>(code) * 0x1p-24F;
    if (code >= 0x7c00U) magnitude = std::bit_cast<float>((code << 13) | 0x7f800000U);
    return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
#endif
  }
};

// FP8 e4m3fn: a sign, four exponent bits with bias 7 and three mantissa bits. It has no infinities, and 0x7f
// and 0xff are NaN.
struct Fp8 {
  static constexpr float kMax = 448.0F;

  uint8_t bits;

  Fp8() = default;

  // Rounds to nearest, ties to even, and saturates at kMax.
  TONIC_PORTABLE explicit Fp8(float value) {
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    bits = static_cast<uint8_t>(pair);
#else
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7fffffffU;
    uint32_t code = 0x7f;
    if (magnitude < std::bit_cast<uint32_t>(0x1p-6F)) {
      // Subnormals are multiples of 2^-9, which is the unit in the last place of 2^14: the addition rounds.
      code = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xfU;
    } else if (magnitude < std::bit_cast<uint32_t>(kMax)) {
      code = ((magnitude + 0x7ffffU + ((magnitude >> 20) & 1U)) >> 20) - ((127 - 7) << 3);
    } else if (magnitude <= 0x7f800000U) {
      code = 0x7e;
    }
    bits = static_cast<uint8_t>(code | ((wide >> 24) & 0x80U));
#endif
  }

  TONIC_PORTABLE explicit operator float() const {
    const uint32_t code = bits & 0x7fU;
    float magnitude = std::bit_cast<float>((code + ((127 - 7) << 3)) << 20);
    if (code < 8) magnitude = static_cast<float>(code) * 0x1p-9F;
    if (code == 0x7f) magnitude = std::bit_cast<float>(0x7fc00000U);
    return (bits & 0x80U) != 0 ? -magnitude : magnitude;
  }
};

// The scale that maps a row whose largest magnitude is `abs_max` onto FP8: real value = stored value x scale.
// The floor keeps the scale of an all-zero row, and its product with another scale, a normal number.
TONIC_PORTABLE float fp8_scale(float abs_max) {
  constexpr float kFloor = 0x1p-60F;
  const float scale = abs_max / Fp8::kMax;
  return scale > kFloor ? scale : kFloor;
}

}  // namespace tonic
