// Experts' products with MXFP4 weights, which go from memory to mma.sync through registers alone.
//
// A warp takes kRows outputs for kTokens routes. The weights are the left operand, so the four lanes that
// share a row each load one whole MXFP4 block of it, and the tokens' lanes load the matching inputs. That
// permutes the inner dimension, in the same way for any number of tokens. Each output still has one
// accumulator.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/products.cuh"
#include "core/mxfp4.h"

namespace tonic::gpu {
namespace {

constexpr int kWarps = 4;

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Codes j and j + 4 of a word's eight, as a pair of bf16. Putting a code's sign on bf16's sign and its other
// three bits across the start of bf16's exponent gives its value times 2^-126, subnormals included.
__device__ __forceinline__ uint32_t widen_pair(uint32_t codes, int j, uint32_t scales) {
  constexpr uint32_t kTwoTo126 = 0x7e807e80;
  const uint32_t tiny = ((codes >> 4 * j & 0x000f000f) * (1 << 12 | 1 << 6)) & 0x81c081c0;
  return multiply_pairs(multiply_pairs(tiny, kTwoTo126), scales);
}

// Elements j and j + 4 of eight.
__device__ __forceinline__ uint32_t input_pair(const uint4& inputs, int j) {
  return __byte_perm(j < 2 ? inputs.x : inputs.y, j < 2 ? inputs.z : inputs.w, j % 2 == 0 ? 0x5410 : 0x7632);
}

// One lane's block of each of its rows.
template <int kMyRows>
struct WeightBlocks {
  uint4 codes[kMyRows];
  uint32_t exponents[kMyRows];

  __device__ uint32_t pair(int i, int word, int j) const {
    const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
    return widen_pair(words[word], j, exponents[i] * 0x00800080);
  }
};

template <int kRows, int kTokens, int kAhead>
__global__ void __launch_bounds__(kWarps* kWave)
    product(Matrix<Bf16> x, Matrix<uint8_t> codes, Matrix<uint8_t> exponents, RowRuns runs,
            LinearEpilogue<Bf16> finish, Matrix<Bf16> out) {
  begin_kernel();
  using Sums = WarpTile<kRows, kTokens>;
  const RowRun run = runs[blockIdx.x % runs.slots()];
  const int first_output = (blockIdx.x / runs.slots() * kWarps + wave_index()) * kRows;
  if (run.count == 0 || first_output >= out.cols) return;
  const int block_count = exponents.cols;

  const auto load_weights = [&](int block) {
    WeightBlocks<Sums::kMyRows> loaded{};
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i) {
      if (block >= block_count || first_output + Sums::row(i) >= out.cols) continue;
      const int64_t row = run.expert * out.cols + first_output + Sums::row(i);
      loaded.codes[i] = __ldcs(reinterpret_cast<const uint4*>(codes[row]) + block);
      loaded.exponents[i] = exponents[row][block];
    }
    return loaded;
  };

  Sums sums{};
  const auto add_blocks = [&](const WeightBlocks<Sums::kMyRows>& weights, int block) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint4 inputs[kTokens / 8] = {};
#pragma unroll
      for (int t = 0; t < kTokens / 8; ++t) {
        if (block >= block_count || Sums::row(t) >= run.count) continue;
        inputs[t] = reinterpret_cast<const uint4*>(x[run.first + Sums::row(t)] + block * kMxBlock)[word];
      }
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
#pragma unroll
        for (int m = 0; m < kRows / 16; ++m) {
          const uint32_t left[] = {weights.pair(2 * m, word, j), weights.pair(2 * m + 1, word, j),
                                   weights.pair(2 * m, word, j + 1), weights.pair(2 * m + 1, word, j + 1)};
#pragma unroll
          for (int n = 0; n < kTokens / 16; ++n) {
            add_block(sums, m, n, left,
                      {input_pair(inputs[2 * n], j), input_pair(inputs[2 * n], j + 1),
                       input_pair(inputs[2 * n + 1], j), input_pair(inputs[2 * n + 1], j + 1)});
          }
        }
      }
    }
  };

  constexpr int kLanes = Sums::kLanesInRow;
  const int my_block = lane_index() % kLanes;
  WeightBlocks<Sums::kMyRows> ahead[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) ahead[i] = load_weights(i * kLanes + my_block);
  for (int first = 0; first < block_count; first += kAhead * kLanes) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int block = first + i * kLanes + my_block;
      add_blocks(ahead[i], block);
      ahead[i] = load_weights(block + kAhead * kLanes);
    }
  }

  sums.for_each([&](float sum, int i, int j) {
    const int output = first_output + Sums::row(i);
    const int token = run.first + Sums::col(j);
    if (output >= out.cols || Sums::col(j) >= run.count) return;
    out[token][output] = Bf16(finish(sum, token, run.expert * out.cols + output));
  });
}

template <int kRows, int kTokens, int kAhead>
Kernel bind_product(const Device& device, const Linear& op) {
  const RowRunsOf runs{op.offsets, op.out.rows, kTokens};
  return bind_kernel("mxfp4_" + std::to_string(kTokens) + "x" + std::to_string(kRows), device,
                     product<kRows, kTokens, kAhead>,
                     {blocks(runs.slots() * ceil_div(op.out.cols, kWarps * kRows)), kWarps * kWave}, op.x,
                     op.weight, op.weight_exponents, runs, op, op.out);
}

}  // namespace

Kernel prepare_mxfp4_product(const Device& device, const Linear& op) {
  const bool few = op.out.rows <= 16 * (op.offsets.rows - 1);
  return few ? bind_product<16, 16, 4>(device, op) : bind_product<64, 32, 1>(device, op);
}

}  // namespace tonic::gpu
