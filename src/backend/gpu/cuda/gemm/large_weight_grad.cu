// The gradient of the experts' weights. cuBLASLt cannot take it, because only the device knows how many rows
// each expert has, and here those are the inner dimension. large.cuh has the work split.
// The sums stay floats, and go to memory straight from the consumers' registers.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/large.cuh"
#include "backend/gpu/kernels/gemm.cuh"

namespace tonic::gpu::large {
namespace {

constexpr int kThreads = kConsumers * kWarpgroup + kWave;

using WeightPipeline = PairedPipeline<DirectLoader<Bf16>, Major::mn, Major::mn, 4>;

// By a warpgroup, in its own box of a stage: the rows from `kept` on are the next expert's.
__device__ __forceinline__ void clear_rows(std::byte* box, int kept) {
  constexpr int kInRow = kBoxBytes / sizeof(uint4);
  for (int i = kept * kInRow + threadIdx.x % kWarpgroup; i < kDepth * kInRow; i += kWarpgroup)
    reinterpret_cast<uint4*>(box)[i] = {};
  publish_shared_writes();
  synchronize_warps<kWarpgroup>(1 + threadIdx.x / kWarpgroup);
}

__global__ void __cluster_dims__(kPair) __launch_bounds__(kThreads, 1)
    weight_grad(const __grid_constant__ TensorMap d_out, const __grid_constant__ TensorMap x,
                const int32_t* offsets, int experts, TileOrder order, Matrix<float> d_weight,
                bool overwrites) {
  auto& pipeline = aligned_shared_memory<WeightPipeline>();
  pipeline.init();
  begin_kernel();

  // Calls visit(the expert's rows, this block's first output, the tile's first input).
  const auto for_each_tile = [&](auto visit) {
    for_my_tiles(experts * order.count(), [&](int index) {
      const auto [row, col] = order[index % order.count()];
      visit(rows_of_expert(offsets, index / order.count(), 0), row * kSide + rank_in_pair() * kHalf,
            col * kSide);
    });
  };

  if (warpgroup_index() == kConsumers) {
    if (lane_index() != 0) return;
    PipelineState at;
    for_each_tile([&](const RowRun& run, int first_output, int first_input) {
      pipeline.fetch(at, {d_out, run.first, first_output},
                     {x, run.first, first_input + rank_in_pair() * kHalf}, ceil_div(run.count, kDepth));
    });
    return pipeline.drain(at);
  }

  const int outputs = static_cast<int>(d_weight.rows) / experts;
  const int group = warpgroup_index();
  auto mainloop = pipeline.mainloop();
  for_each_tile([&](const RowRun& run, int first_output, int first_input) {
    Sums sums =
        mainloop.run(ceil_div(run.count, kDepth), {}, pipeline.locator(group), [&](int stage, int k_tile) {
          if (run.count - k_tile * kDepth < kDepth)
            clear_rows(pipeline.rows_of(stage, group), run.count - k_tile * kDepth);
        });
    sums.for_each([&](float sum, int i, int j) {
      const int output = first_output + 16 * wave_index() + Sums::row(i);
      const int input = first_input + Sums::col(j);
      if (j % 2 != 0 || output >= outputs || input >= d_weight.cols) return;
      auto* target = reinterpret_cast<float2*>(d_weight[run.expert * outputs + output] + input);
      const float2 pair{sum, sums.values[i][j | 1]};
      if (overwrites) {
        *target = pair;
      } else {
        atomicAdd(target, pair);  // Each element has one writer. This only spares it the wait for a load.
      }
    });
  });
}

}  // namespace
}  // namespace tonic::gpu::large

namespace tonic::gpu {

Kernel prepare_large_gemm(const Device& device, const LinearWeightGrad& op) {
  using namespace large;
  const int64_t experts = op.offsets.rows - 1;
  const TileOrder order{static_cast<int>(ceil_div(op.d_out.cols, kSide)),
                        static_cast<int>(ceil_div(op.x.cols, kSide))};
  const Grid grid{paired_blocks(device, experts * order.rows * order.cols), kThreads,
                  sizeof(WeightPipeline) + kBoxAlignment};
  return bind_kernel("wgmma_large", device, weight_grad, grid, WeightPipeline::Left::boxes_of(op.d_out),
                     WeightPipeline::Right::boxes_of(op.x), op.offsets, experts, order, op.d_weight,
                     op.overwrites);
}

}  // namespace tonic::gpu
