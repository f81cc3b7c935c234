// Puts tokens into the order of widening.cuh, as wgmma must find them in memory, through the norm if they
// have one. A block takes a token, or without a norm a piece of one.

#include "backend/gpu/cuda/gemm/input_row.cuh"
#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/widening.cuh"

namespace tonic::gpu::widening {
namespace {

constexpr int kThreadInputs = 8 * kRoundChunks;
constexpr int kPieceThreads = 128;  // Few enough to fit beside a GEMM's block.

struct Permutation {
  Matrix<Bf16> out;
  Matrix<int> cleared;
  unsigned chunk_values;

  explicit Permutation(const PermutedInputs& op)
      : out(op.out), cleared(op.cleared), chunk_values(op.chunk_values) {}

  __device__ void clear() const {
    if (blockIdx.y > 0) return;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < cleared.rows * cleared.cols;
         i += gridDim.x * blockDim.x)
      cleared.data[i] = 0;
  }

  // A thread takes the same octet of a round's four chunks, and writes each of its pairs beside the others'.
  __device__ __forceinline__ void write(const Bf16* token, int width, unsigned column) const {
    const unsigned in_round = column & kRoundChunks * chunk_values - 1;
    std::array<uint32_t, 4> octets[kRoundChunks];
#pragma unroll
    for (int chunk = 0; chunk < kRoundChunks; ++chunk) {
      const int input = column - in_round + chunk * chunk_values + in_round / kRoundChunks;
      const uint4 octet = input < width ? *reinterpret_cast<const uint4*>(token + input) : uint4{};
      octets[chunk] = {octet.x, octet.y, octet.z, octet.w};
    }
    uint4* target = reinterpret_cast<uint4*>(out[blockIdx.x] + column);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      target[pair] = {octets[0][pair], octets[1][pair], octets[2][pair], octets[3][pair]};
  }
};

__global__ void __launch_bounds__(kPieceThreads) permute_inputs(Matrix<Bf16> x, Permutation permutation) {
  begin_kernel();
  permutation.clear();
  const unsigned column = (blockIdx.y * kPieceThreads + threadIdx.x) * kThreadInputs;
  if (column < permutation.out.cols) permutation.write(x[blockIdx.x], x.cols, column);
}

// It has twice the threads of a norm, which makes a few tokens quicker, and few enough registers to fit
// beside a GEMM.
__global__ void __maxnreg__(56)
    permute_normalised(const __grid_constant__ InputRows rows, Permutation permutation) {
  Bf16* scratch = &shared_memory<Bf16>();
  InputRow<kNormRuns / 2> row(rows);
  begin_kernel();
  permutation.clear();
  row.take(blockIdx.x, scratch, /*stores=*/true);
  row.for_each([&](int column, auto run) { *reinterpret_cast<decltype(run)*>(scratch + column) = run; });
  __syncthreads();
  for_my_columns<kThreadInputs>(permutation.out.cols,
                                [&](int column) { permutation.write(scratch, rows.x.cols, column); });
}

}  // namespace

Kernel prepare_permuted_inputs(const Device& device, const FusedLinear& fused, const PermutedInputs& op) {
  const Tensor& x = fused.linear.x;
  leave_shared_for_others(permute_inputs);
  leave_shared_for_others(permute_normalised);
  if (fused.has_prologue()) {
    return bind_kernel("permute_normalised", device, permute_normalised,
                       {blocks(x.rows), 2 * norm_threads(x.cols), static_cast<int>(x.row_bytes())}, fused,
                       op);
  }
  return bind_kernel("permute_inputs", device, permute_inputs,
                     {blocks(x.rows, ceil_div(op.out.cols, kPieceThreads * kThreadInputs)), kPieceThreads}, x,
                     op);
}

}  // namespace tonic::gpu::widening
