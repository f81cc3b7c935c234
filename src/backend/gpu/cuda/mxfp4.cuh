#pragma once

// What the two products with MXFP4 weights share: above all their order, which makes their bits the same.
//
// The weights are the left operand, and are widened in registers. The four lanes that share a row each take
// one whole MXFP4 block of it: a round. So the inner dimension is permuted, and a round's step s has inputs
// 4s to 4s + 3 of each block. The two halves of a row are summed apart and then added, which lets one token
// give every multiprocessor enough warps.

#include "backend/gpu/cuda/widen.cuh"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/swiglu.cuh"
#include "core/mxfp4.h"

namespace tonic::gpu::mxfp4 {

constexpr int kRoundBlocks = 4;
constexpr int kStageRounds = 2;
constexpr int kStageBlocks = kStageRounds * kRoundBlocks;
constexpr int kWordsInBlock = 4;

// The first half of a row is this many stages.
__device__ __forceinline__ int stages_in_half(int block_count) {
  return ceil_div(block_count, 2 * kStageBlocks);
}

// Undoes widen_fp4()'s factor and applies a block's exponent. One product does both up to kUsual, which is
// far above any trained weight's.
struct BlockScale {
  static constexpr uint32_t kUsual = 128;
  static constexpr uint32_t kExponents = 0x00800080;

  uint32_t first;
  uint32_t second;

  __device__ explicit BlockScale(uint32_t exponent)
      : first(exponent == 0 ? 0 : (min(exponent, kUsual) + 126) * kExponents),
        second((max(exponent, kUsual) - 1) * kExponents) {}

  template <bool kIsUsual>
  __device__ uint32_t times(uint32_t pair) const {
    return kIsUsual ? multiply_pairs(pair, first) : multiply_pairs(multiply_pairs(pair, first), second);
  }
};

// Fills this lane's i-th row in the left operands of two steps, from one word of its block.
template <bool kIsUsual>
__device__ __forceinline__ void widen_word(uint32_t (*steps)[4], int i, const uint4& block, int word,
                                           const BlockScale& scale) {
  const uint32_t words[] = {block.x, block.y, block.z, block.w};
#pragma unroll
  for (int byte = 0; byte < 4; ++byte)
    steps[byte / 2][byte % 2 * 2 + i] = scale.times<kIsUsual>(widen_fp4(words[word], byte));
}

struct Operands {
  Matrix<Bf16> x;
  Matrix<uint4> codes;
  Matrix<uint8_t> exponents;
  Matrix<Bf16> out;
  const Bf16* bias;
  GluShape glu;
  bool gated;

  explicit Operands(const Linear& op)
      : x(op.x),
        codes(op.weight),
        exponents(op.weight_exponents),
        out(op.result()),
        bias(op.bias.data<Bf16>()),
        glu(op.glu),
        gated(op.gated) {
    codes.cols = exponents.cols;
  }

  // The row of the weights for an output, or for its gate or up. Outputs past the last repeat it.
  __device__ int weight_row(int expert, int output, bool is_up) const {
    const int width = out.cols;
    return (gated ? 2 * expert + is_up : expert) * width + min(output, width - 1);
  }
};

// A row's results, before any SwiGLU.
template <int N>
__device__ __forceinline__ Floats<N> joined(const Floats<N>& half, const Floats<N>& other_half, Bf16 bias) {
  return rounded<Bf16>(half + other_half + static_cast<float>(bias));
}

// For an even number of outputs.
Kernel prepare_many_tokens(const Device& device, const Linear& op);

}  // namespace tonic::gpu::mxfp4
