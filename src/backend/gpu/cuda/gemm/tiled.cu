// A GEMM of any number of tokens, with a block for each tile. mainloop.cuh has the order of summation.
//
// A block takes kCols outputs for 64 tokens in each of its kGroups consumer warpgroups. One further warp is
// the producer. A stage is kBoxes boxes of x, then as many of the weights.
//
// With few tokens the GEMM is a stream of weights. Only the tokens that exist are copied, and wgmma reads
// whatever follows them for its other rows, whose results are dropped. The first stages' weights are
// requested while the kernel before is still running, unless they depend on its routing.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/mainloop.cuh"
#include "backend/gpu/kernels/gemm.cuh"

namespace tonic::gpu {
namespace {

constexpr int kMostStages = 12;

template <int kCols>
struct StageLayout {
  static constexpr int kBoxes = std::min(4, 128 / kCols);
  static constexpr int kWeightBoxBytes = kCols * kBoxBytes;

  int tokens;  // Rows in a box of x.
  int stages;
  int k_tiles;  // Stages' worth of inputs in a row.

  __host__ __device__ int x_box_bytes() const { return tokens * kBoxBytes; }
  __host__ __device__ int stage_bytes() const { return kBoxes * (x_box_bytes() + kWeightBoxBytes); }
  __device__ int x_offset(int stage) const { return stage * stage_bytes(); }
  __device__ int weight_offset(int stage) const { return x_offset(stage) + kBoxes * x_box_bytes(); }
};

template <class Loader, int kGroups, int kCols>
__global__ void __launch_bounds__(kGroups* kWarpgroup + kWave)
    tiled_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, RowRuns runs,
               Matrix<float> block_scales, LinearEpilogue<Bf16> finish, Matrix<Bf16> out,
               StageLayout<kCols> layout) {
  using Sums = WarpTile<16, kCols>;
  constexpr int kBoxes = StageLayout<kCols>::kBoxes;
  __shared__ Pipeline<kMostStages> pipeline;
  std::byte* base = &aligned_shared_memory<std::byte>();

  admit_next_kernel();
  if (threadIdx.x == 0) {
    prefetch_map(x);
    prefetch_map(weight);
  }
  if (runs.routed()) wait_for_earlier_kernels();

  // Neighbouring blocks share the larger operand, so that it passes through the L2 cache once.
  const unsigned tiles = gridDim.x / runs.slots();
  const bool share_tokens = runs.routed() || out.rows > out.cols;
  const RowRun run = runs[share_tokens ? blockIdx.x / tiles : blockIdx.x % runs.slots()];
  if (run.count == 0) return;
  const int first_output = (share_tokens ? blockIdx.x % tiles : blockIdx.x / runs.slots()) * kCols;
  const int first_weight = run.expert * out.cols + first_output;
  const int group = warpgroup_index();

  if (threadIdx.x < layout.stages) pipeline.init(threadIdx.x, kGroups * kWarpgroup / kWave);
  __syncthreads();

  if (group == kGroups) {
    if (lane_index() != 0) return;
    const Reuse reuse = kGroups == 1 && (runs.routed() || runs.slots() == 1) ? Reuse::never : Reuse::normal;
    const auto request_weights = [&](int k_tile, int stage, Barrier& full) {
      full.arrive_expecting(layout.stage_bytes());
      copy_boxes(base + layout.weight_offset(stage), weight, first_weight, k_tile * kBoxes, full, reuse);
    };
    for (int stage = 0; stage < layout.stages; ++stage) request_weights(stage, stage, pipeline.full(stage));
    wait_for_earlier_kernels();

    PipelineState at;
    for (int k_tile = 0; k_tile < layout.k_tiles; ++k_tile, at.advance(layout.stages)) {
      if (at.phase > 0) request_weights(k_tile, at.stage, pipeline.acquire(at));
      copy_boxes(base + layout.x_offset(at.stage), x, run.first, k_tile * kBoxes, pipeline.full(at.stage));
    }
    return;
  }

  const BlockScales scales(block_scales, first_weight, first_weight);
  if constexpr (Loader::kHasBlockScales) scales.prefetch();
  wait_for_earlier_kernels();
  Mainloop<Loader, TileShape{kCols, kBoxes, kMostStages}> mainloop(pipeline, layout.stages);
  Sums sums = mainloop.run(layout.k_tiles, scales, [&](int stage, int) {
    return StageOperands{Descriptor(base + layout.x_offset(stage) + group * kGroupRows * kBoxBytes),
                         Descriptor(base + layout.weight_offset(stage)), layout.x_box_bytes(),
                         layout.kWeightBoxBytes};
  });

  // All scales are read before any result is stored, or each would wait for memory in turn.
  const auto token = [&](int i) { return 16 * wave_index() + Sums::row(i); };
  const int cols = min(static_cast<int>(out.cols) - first_output, kCols);
  sums.for_each([&](float& sum, int i, int j) {
    sum = finish(sum, run.first + min(token(i), run.count - 1), first_weight + min(Sums::col(j), cols - 1));
  });
  sums.for_each([&](float, int i, int j) {
    const int col = Sums::col(j);
    if (j % 2 != 0 || token(i) >= run.count || col >= cols) return;
    const Floats<2> pair{sums.values[i][j], sums.values[i][j | 1]};
    Bf16* target = out[run.first + token(i)] + first_output + col;
    if (out.cols % 2 == 0) {
      store(target, pair);
    } else {
      target[0] = Bf16(pair[0]);
      if (col + 1 < cols) target[1] = Bf16(pair[1]);
    }
  });
}

template <int kGroups, int kCols>
Kernel bind_gemm(const Device& device, const Linear& op, const RowRunsOf& runs) {
  const int64_t count = runs.slots() * ceil_div(op.out.cols, kCols);
  StageLayout<kCols> layout{.tokens = static_cast<int>(runs.longest)};
  layout.k_tiles = ceil_div(op.x.row_bytes(), layout.kBoxes * kBoxBytes);

  // A block leaves half of the shared memory to another, of this GEMM or the next. It takes all if FP8's
  // second accumulator leaves no registers for another, or if half is too shallow a pipeline and the blocks
  // fit anyway.
  constexpr int kHalf = 104 << 10;
  const bool alone =
      (kGroups > 1 && op.x.scales) || (kHalf / layout.stage_bytes() < 4 && count <= device.multiprocessors);
  layout.stages = std::min({(alone ? 2 * kHalf : kHalf) / layout.stage_bytes(), layout.k_tiles, kMostStages});
  const Grid grid{blocks(count), kGroups * kWarpgroup + kWave,
                  layout.stages * layout.stage_bytes() + kBoxAlignment};
  return for_direct_loader(op, [&]<class Loader>(Loader) {
    return bind_kernel("wgmma_" + std::to_string(layout.tokens) + "x" + std::to_string(kCols), device,
                       tiled_gemm<Loader, kGroups, kCols>, grid, BoxesOf{op.x, layout.tokens, layout.kBoxes},
                       BoxesOf{op.weight, kCols, layout.kBoxes}, runs, op.weight.group_scales(), op, op.out,
                       layout);
  });
}

}  // namespace

bool fits_one_wave(const Device& device, const Linear& op) {
  return !op.offsets &&
         ceil_div(op.out.rows, kGroupRows) * ceil_div(op.out.cols, 64) <= device.multiprocessors;
}

Kernel prepare_tiled_gemm(const Device& device, const Linear& op) {
  RowRunsOf runs{op.offsets, op.out.rows, 2 * kSkinnyRows};
  const int64_t mean_tokens = ceil_div(op.out.rows, runs.experts());
  if (mean_tokens > kSkinnyRows && !fits_one_wave(device, op)) return bind_gemm<2, 128>(device, op, runs);

  // One run should hold most experts' tokens, though some experts have well over the mean.
  runs.longest = std::min(round_up(op.offsets ? 2 * mean_tokens : mean_tokens, 8), kSkinnyRows);

  // Every block reads all of its tokens, so more of them call for wider blocks, as long as most
  // SMs get one. So do narrow blocks too many to run at once, since each is slow to start.
  const int64_t busy_runs = op.offsets ? std::min(op.out.rows, runs.experts()) : runs.slots();
  const auto suits = [&](int64_t cols) {
    const int64_t busy_blocks = busy_runs * (op.out.cols / cols);
    return busy_blocks > device.multiprocessors ||
           (cols <= 4 * runs.longest && busy_blocks >= device.multiprocessors * 2 / 3);
  };
  if (suits(128)) return bind_gemm<1, 128>(device, op, runs);
  if (suits(64)) return bind_gemm<1, 64>(device, op, runs);
  if (suits(32)) return bind_gemm<1, 32>(device, op, runs);
  return bind_gemm<1, 16>(device, op, runs);
}

}  // namespace tonic::gpu
