#pragma once

// Our matrix-core kernels. Those for one op give the same bits, so the number of rows may choose among them.

#include "backend/gpu/kernels/attention_problem.h"

namespace tonic::gpu {

// out[i, j] = (left's line i . right's line j) * scale * col_scales[j] * row_scales[i]
//             + bias[j] + addend[i, j] * addend_scale
//
// The factors are bf16, f16 or FP8, of any shape. `out` is f32, or else 16 bits wide like bias and addend.
struct MfmaGemm {
  // Offsets within a tile are 32 bits wide.
  static constexpr int64_t kRowBytesLimit = 8 << 20;

  struct Factor {
    // On the right, one whose dtype is not the left's is widened to bf16 with its scales.
    EncodedTensor values;
    bool lines_are_columns = false;  // Not in FP8, and on the left only if on the right too.
  };

  Factor left;
  Factor right;
  Tensor out;

  // Every tensor stacks this many matrices, unless there are offsets.
  int64_t matrices = 1;
  Tensor row_offsets;    // Divide the rows of `left` and `out` among right's matrices.
  Tensor depth_offsets;  // Divide the rows of both factors among out's matrices.

  float scale = 1;
  Tensor col_scales;  // Optional, and together. One value may stand for all.
  Tensor row_scales;
  Tensor bias;    // Optional.
  Tensor addend;  // Optional, and may be `out`.
  float addend_scale = 1;
};

Kernel prepare_tiled_gemm(const Device& device, const MfmaGemm& product);

// For what a Linear in bf16 can be.
Kernel prepare_skinny_gemm(const Device& device, const MfmaGemm& product);

// For bf16 or f16, a positive scale, and head dimensions that are a multiple of eight, up to 128.
void add_mfma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);
void add_mfma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem);

}  // namespace tonic::gpu
