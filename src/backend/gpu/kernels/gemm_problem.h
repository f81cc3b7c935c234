#pragma once

// Every op that is a matrix product, in the one form that a tiled kernel or a vendor's library takes.

#include "backend/gpu/kernels/orthogonalise.h"

namespace tonic::gpu {

// out[i, j] = (left's line i . right's line j) * scale * col_scales[j] * row_scales[i]
//             + bias[j] + addend[i, j] * addend_scale
struct GemmProblem {
  struct Factor {
    // On the right, one whose dtype is not the left's is widened to bf16 with its scales.
    EncodedTensor values;
    bool lines_are_columns = false;  // Not in FP8, and on the left only if on the right too.
  };

  Factor left;
  Factor right;
  Tensor out;  // Bias and addend have its dtype.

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

inline int64_t experts_of(const Tensor& offsets) { return offsets ? offsets.rows - 1 : 1; }

inline GemmProblem problem_of(const Linear& op) {
  return {.left = {op.x},
          .right = {op.weight},
          .out = op.out,
          .matrices = op.experts(),
          .row_offsets = op.offsets,
          .col_scales = op.x.dtype == op.weight.dtype ? op.weight.scales : Tensor{},
          .row_scales = op.x.scales,
          .bias = op.bias};
}

inline GemmProblem problem_of(const LinearInputGrad& op) {
  return {.left = {op.d_out},
          .right = {.values = op.weight, .lines_are_columns = true},
          .out = op.d_x,
          .matrices = experts_of(op.offsets),
          .row_offsets = op.offsets,
          .addend = op.addend};
}

inline GemmProblem problem_of(const LinearWeightGrad& op) {
  return {.left = {.values = op.d_out, .lines_are_columns = true},
          .right = {.values = op.x, .lines_are_columns = true},
          .out = op.d_weight,
          .matrices = experts_of(op.offsets),
          .depth_offsets = op.offsets,
          .addend = op.overwrites ? Tensor{} : op.d_weight};
}

inline GemmProblem problem_of(const Fp8Gemm& op) {
  return {.left = {op.a},
          .right = {op.b},
          .out = op.out,
          .col_scales = op.b_scale,
          .row_scales = op.a_scale,
          .bias = op.bias,
          .addend = op.addend};
}

inline GemmProblem problem_of(const BatchedGemm& stack) {
  return {.left = {.values = stack.a, .lines_are_columns = stack.transpose_a},
          .right = {.values = stack.b, .lines_are_columns = !stack.transpose_b},
          .out = stack.out,
          .matrices = stack.matrices,
          .scale = stack.scale,
          .addend = stack.addend,
          .addend_scale = stack.addend_scale};
}

}  // namespace tonic::gpu
