#include "core/mxfp4.h"

#include <algorithm>
#include <cmath>

namespace tonic {
namespace {

uint32_t nearest_code(float value) {
  uint32_t code = value < 0 ? 8 : 0;
  for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F})
    code += std::abs(value) > midpoint;
  return code;
}

}  // namespace

void widen_mxfp4(const uint8_t* codes, const uint8_t* exponents, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    values[i] = fp4_value(codes[i / 2] >> (i % 2 * 4)) * mx_scale(exponents[i / kMxBlock]);
  }
}

// The scale puts a block's largest magnitude in [4, 8), so values that MXFP4 holds come back exactly.
void quantize_mxfp4(const float* values, uint8_t* codes, uint8_t* exponents, int64_t count) {
  for (int64_t first = 0; first < count; first += kMxBlock) {
    float abs_max = 0;
    for (int64_t i = first; i < first + kMxBlock; ++i) abs_max = std::max(abs_max, std::abs(values[i]));
    const int exponent = std::clamp<int>((std::bit_cast<int32_t>(abs_max) >> 23) - 2, 1, kMaxMxExponent);
    exponents[first / kMxBlock] = exponent;
    const float inverse = 1 / mx_scale(exponent);
    for (int64_t i = first; i < first + kMxBlock; i += 2) {
      codes[i / 2] = nearest_code(values[i] * inverse) | nearest_code(values[i + 1] * inverse) << 4;
    }
  }
}

}  // namespace tonic
