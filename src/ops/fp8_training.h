#pragma once

// The ops of FP8 training, for a device that multiplies in FP8. A scale covers a whole tensor, so a
// row's result depends on the batch: these are outside the numerics contract, but repeat from run to run.

#include <string_view>
#include <tuple>

#include "ops/tensor.h"

namespace tonic {

// Every side of an FP8 product's operands is a multiple of this.
constexpr int64_t kFp8Side = 16;

//   scale = tensor_scale(max |x|)
//   out   = x / scale
struct Cast {
  static constexpr std::string_view kName = "cast";
  Tensor x;
  Tensor out;         // Optional fp8.
  Tensor transposed;  // Optional: out's transpose, since FP8 products read only along rows.
  Tensor scale;       // f32 [1, 1]

  // f32 [1, 1], which receives the scale too. Kept from run to run, it lets a kernel cast in the same pass
  // that finds the maximum, and go over x again only if the scale has changed. It never affects a result.
  Tensor guess;

  auto operands() { return std::tie(x, out, transposed, scale, guess); }
};

// out[i, j] = (a[i] . b[j]) * a_scale * b_scale + bias[j] + addend[i, j]
//
// A projection is one of these, and so is each of its two gradients.
struct Fp8Gemm {
  static constexpr std::string_view kName = "fp8_gemm";
  Tensor a;
  Tensor a_scale;
  Tensor b;
  Tensor b_scale;
  Tensor bias;    // Optional [outputs, 1]
  Tensor addend;  // Optional. May be `out` itself.
  Tensor out;     // In the activations' dtype, or wide.

  auto operands() { return std::tie(a, a_scale, b, b_scale, bias, addend, out); }
};

}  // namespace tonic
