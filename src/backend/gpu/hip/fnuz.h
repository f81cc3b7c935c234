#pragma once

// gfx942's FP8 is e4m3fnuz, where files and the host have e4m3fn. Its exponent bias is one higher, so the
// same bits mean half as much. It has no negative zero, and keeps that code for its only NaN.
//
// An fp8 tensor on the device holds half of each value, which is exact and changes only three codes. Copies
// convert them, and kernels put the factor back.

#include <cstdint>

namespace tonic::gpu {

constexpr uint8_t kFnuzNan = 0x80;

constexpr uint8_t to_fnuz(uint8_t code) { return code == 0x80 ? 0 : (code & 0x7f) == 0x7f ? kFnuzNan : code; }
constexpr uint8_t from_fnuz(uint8_t code) { return code == kFnuzNan ? 0x7f : code; }

}  // namespace tonic::gpu
