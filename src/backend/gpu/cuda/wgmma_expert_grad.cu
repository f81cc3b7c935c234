// The two gradients of the experts' product on wgmma. cuBLASLt cannot take them, because only the device
// knows how many rows each expert has.
//
// A block takes 128 x 128 of the result, half for each consumer warpgroup, and walks the inner dimension 64
// at a time. Two blocks share a multiprocessor, so that one's stores overlap the other's products.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/wgmma.cuh"
#include "backend/gpu/products.cuh"

namespace tonic::gpu {
namespace {

constexpr int kGroups = 2;
constexpr int kThreads = kGroups * kWarpgroup + kWave;
constexpr int kTile = kGroups * kGroupRows;
constexpr int kDepth = 64;

using Sums = WarpTile<16, kTile>;

// The right operand always has a row for each step of the inner dimension. The left has too, if kLeftAcross.
template <bool kLeftAcross>
struct Stage {
  std::conditional_t<kLeftAcross, BoxTile<kDepth, kTile>, BoxTile<kTile, kDepth>> left;
  BoxTile<kDepth, kTile> right;
};

template <bool kLeftAcross>
using Stages = Channel<Stage<kLeftAcross>, 3>;

// fetch(stage, k, landed) starts the copies from step k of the inner dimension on. put(row, col, pair) takes
// the results.
template <bool kLeftAcross, class Fetch, class Put>
__device__ __forceinline__ void multiply(int depth, Fetch fetch, Put put) {
  auto& stages = aligned_shared_memory<Stages<kLeftAcross>>();
  if (threadIdx.x == 0) stages.init(kGroups * kWarpgroup);
  __syncthreads();

  const int group = warpgroup_index();
  if (group == kGroups) {
    for (int k = 0; k < depth && lane_index() == 0; k += kDepth) {
      const auto slot = stages.reserve(k / kDepth);
      slot.filled.arrive_expecting(sizeof slot.item);
      fetch(slot.item, k, slot.filled);
    }
    return;
  }

  Sums sums{};
  for (int k = 0; k < depth; k += kDepth) {
    auto& stage = stages.receive(k / kDepth);
    if (kLeftAcross && depth - k < kDepth) {  // The last rows are the next expert's.
      auto* chunks = reinterpret_cast<uint4*>(stage.left.boxes[kLeftAcross ? group : 0]);
      for (int i = (depth - k) * 8 + threadIdx.x % kWarpgroup; i < kDepth * 8; i += kWarpgroup)
        chunks[i] = {};
      publish_shared_writes();
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kWarpgroup) : "memory");
    }
    const Descriptor left = Descriptor(stage.left.boxes) + group * kGroupRows * kBoxBytes;
    const Descriptor right(stage.right.boxes, sizeof stage.right.boxes[0]);
    begin_products(sums);
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      constexpr int kAcross = 16 * kBoxBytes;
      start_dot_step<Bf16, true, kLeftAcross, true>(sums, left + step * (kLeftAcross ? kAcross : kStepBytes),
                                                    right + step * kAcross);
    }
    commit_products();
    await_products<0>(sums);
    stages.release(k / kDepth);
  }
  sums.for_each([&](float sum, int i, int j) {
    if (j % 2 == 0)
      put(16 * wave_index() + Sums::row(i), Sums::col(j), Floats<2>{sum, sums.values[i][j | 1]});
  });
}

__global__ void __launch_bounds__(kThreads, 2)
    input_grad(const __grid_constant__ TensorMap d_out, const __grid_constant__ TensorMap weight, int outputs,
               RowRuns runs, Matrix<Bf16> addend, Matrix<Bf16> d_x) {
  begin_kernel();
  const int input_tiles = ceil_div(d_x.cols, kTile);
  const RowRun run = runs[blockIdx.x / input_tiles];
  const int first_input = blockIdx.x % input_tiles * kTile;
  if (run.count == 0) return;

  multiply<false>(
      outputs,
      [&](auto& stage, int k, Barrier& landed) {
        stage.left.start_copy(d_out, run.first, k, landed);
        stage.right.start_copy(weight, run.expert * outputs + k, first_input, landed);
      },
      [&](int row, int col, Floats<2> pair) {
        if (row >= run.count || first_input + col >= d_x.cols) return;
        if (addend) pair = pair + load<2>(addend[run.first + row] + first_input + col);
        store(d_x[run.first + row] + first_input + col, pair);
      });
}

__global__ void __launch_bounds__(kThreads, 2)
    weight_grad(const __grid_constant__ TensorMap d_out, const __grid_constant__ TensorMap x,
                const int32_t* offsets, Matrix<float> d_weight) {
  begin_kernel();
  const int outputs = d_weight.rows / gridDim.y;
  const int input_tiles = ceil_div(d_weight.cols, kTile);
  const RowRun run = rows_of_expert(offsets, blockIdx.y, 0);
  const int first_output = blockIdx.x / input_tiles * kTile;
  const int first_input = blockIdx.x % input_tiles * kTile;
  if (run.count == 0) return;

  multiply<true>(
      run.count,
      [&](auto& stage, int k, Barrier& landed) {
        stage.left.start_copy(d_out, run.first + k, first_output, landed);
        stage.right.start_copy(x, run.first + k, first_input, landed);
      },
      [&](int row, int col, Floats<2> pair) {
        if (first_output + row >= outputs || first_input + col >= d_weight.cols) return;
        // Each element has one writer. The atomic only spares it the wait for a load.
        float* target = d_weight[run.expert * outputs + first_output + row] + first_input + col;
        atomicAdd(target, pair[0]);
        atomicAdd(target + 1, pair[1]);
      });
}

constexpr int kSharedBytes = sizeof(Stages<true>) + kBoxAlignment;

}  // namespace

Kernel prepare_wgmma_product(const Device& device, const LinearInputGrad& op) {
  const RowRunsOf runs{op.offsets, op.d_x.rows, kTile};
  return bind_kernel("wgmma_experts", device, input_grad,
                     {blocks(runs.slots() * ceil_div(op.d_x.cols, kTile)), kThreads, kSharedBytes},
                     BoxTile<kTile, kDepth>::boxes_of(op.d_out), BoxTile<kDepth, kTile>::boxes_of(op.weight),
                     op.d_out.cols, runs, op.addend, op.d_x);
}

Kernel prepare_wgmma_product(const Device& device, const LinearWeightGrad& op) {
  const int64_t tiles = ceil_div(op.d_out.cols, kTile) * ceil_div(op.x.cols, kTile);
  return bind_kernel("wgmma_experts", device, weight_grad,
                     {blocks(tiles, op.offsets.rows - 1), kThreads, kSharedBytes},
                     BoxTile<kDepth, kTile>::boxes_of(op.d_out), BoxTile<kDepth, kTile>::boxes_of(op.x),
                     op.offsets, op.d_weight);
}

}  // namespace tonic::gpu
