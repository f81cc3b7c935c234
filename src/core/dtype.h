#pragma once

#include <cstdint>
#include <string_view>

#include "core/floats.h"

namespace tonic {

// f64 is for the reference back end alone, and no model runs in f16. u8 holds masks and MXFP4.
enum class DType : uint8_t { f64, f32, bf16, fp8, i32, u8, f16 };

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t kBytes[] = {8, 4, 2, 1, 4, 1, 2};
  return kBytes[static_cast<int>(dtype)];
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"f64", "f32", "bf16", "fp8", "i32", "u8", "f16"};
  return kNames[static_cast<int>(dtype)];
}

// The type of statistics, log-probabilities and parameter gradients beside activations of type `dtype`.
constexpr DType wide_type(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

// Calls visitor(T{}) with the C++ type that stores `dtype`.
template <class Visitor>
decltype(auto) visit_dtype(DType dtype, Visitor&& visitor) {
  if (dtype == DType::f64) return visitor(double{});
  if (dtype == DType::f32) return visitor(float{});
  if (dtype == DType::bf16) return visitor(Bf16{});
  if (dtype == DType::f16) return visitor(F16{});
  if (dtype == DType::fp8) return visitor(Fp8{});
  if (dtype == DType::u8) return visitor(uint8_t{});
  return visitor(int32_t{});
}

// Converts `count` elements in host memory, rounding to nearest.
void convert(const void* source, DType from, void* target, DType to, int64_t count);

}  // namespace tonic
