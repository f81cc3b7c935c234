// out = x weight' on wgmma, in bf16 or FP8, for any number of tokens.
//
// A block takes kCols outputs for 64 tokens in each of its kGroups consumer warpgroups. One further warp
// feeds them through a ring of stages. A stage is kBoxes boxes of x, then as many of the weights, 128 bytes
// of the inputs each.
//
// The work is split over outputs alone. Each walks the inputs in order in one accumulator, which gives the
// bits of cuBLASLt without split-K. The tensor cores keep only about 14 bits of an FP8 sum, so there the
// accumulator is emptied into a float after every box.
//
// With few tokens the product is a stream of weights. Only the tokens that exist are copied, and wgmma reads
// whatever follows them for its other rows, whose results are dropped. The first stages' weights are
// requested while the kernel before is still running, unless they depend on its routing.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/wgmma.cuh"
#include "backend/gpu/products.cuh"

namespace tonic::gpu {
namespace {

constexpr int kMostStages = 12;

template <int kCols>
struct Ring {
  static constexpr int kBoxes = std::min(4, 128 / kCols);
  static constexpr int kWeightBoxBytes = kCols * kBoxBytes;

  int tokens;  // Rows in a box of x.
  int stages;
  int fills;  // Stages' worth of inputs in a row.

  __host__ __device__ int x_box_bytes() const { return tokens * kBoxBytes; }
  __host__ __device__ int stage_bytes() const { return kBoxes * (x_box_bytes() + kWeightBoxBytes); }
  __device__ int x_offset(int stage, int box) const { return stage * stage_bytes() + box * x_box_bytes(); }
  __device__ int weight_offset(int stage, int box) const {
    return x_offset(stage, kBoxes) + box * kWeightBoxBytes;
  }
};

template <class T, int kGroups, int kCols>
__global__ void __launch_bounds__(kGroups* kWarpgroup + kWave)
    product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, RowRuns runs,
            LinearEpilogue<Bf16> finish, Matrix<Bf16> out, Ring<kCols> ring) {
  using Sums = WarpTile<16, kCols>;
  constexpr int kBoxes = Ring<kCols>::kBoxes;
  constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  __shared__ Barrier filled[kMostStages];
  __shared__ Barrier drained[kMostStages];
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

  if (threadIdx.x < ring.stages) {
    filled[threadIdx.x].init(1);
    drained[threadIdx.x].init(kGroups * kWarpgroup / kWave);
  }
  __syncthreads();

  if (group == kGroups) {
    if (lane_index() != 0) return;
    const Reuse reuse = kGroups == 1 && (runs.routed() || runs.slots() == 1) ? Reuse::never : Reuse::normal;
    const auto request_weights = [&](int fill, int stage) {
      filled[stage].arrive_expecting(ring.stage_bytes());
      copy_boxes(base + ring.weight_offset(stage, 0), weight, first_weight, fill * kBoxes, filled[stage],
                 reuse);
    };
    for (int stage = 0; stage < ring.stages; ++stage) request_weights(stage, stage);
    wait_for_earlier_kernels();

    Wheel at;
    for (int fill = 0; fill < ring.fills; ++fill, at.advance(ring.stages)) {
      if (at.turns > 0) {
        drained[at.place].wait(at.turns - 1);
        request_weights(fill, at.place);
      }
      copy_boxes(base + ring.x_offset(at.place, 0), x, run.first, fill * kBoxes, filled[at.place]);
    }
    return;
  }

  wait_for_earlier_kernels();
  const auto start_box = [&](Sums& target, int stage, int box) {
    start_dot_box<T, /*kKeep=*/!kFp8>(
        target, Descriptor(base + ring.x_offset(stage, box) + group * kGroupRows * kBoxBytes),
        Descriptor(base + ring.weight_offset(stage, box)));
  };
  const auto release = [&](int stage) {
    if (lane_index() == 0) drained[stage].arrive();
  };
  Sums sums{};
  Wheel at;
  if constexpr (kFp8) {
    for (int fill = 0; fill < ring.fills; ++fill, at.advance(ring.stages)) {
      Sums partials[kBoxes];
      filled[at.place].wait(at.turns);
      begin_products(partials);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) start_box(partials[box], at.place, box);
      commit_products();
      await_products<0>(partials);
      release(at.place);
      for (const Sums& partial : partials)
        sums.for_each([&](float& sum, int i, int j) { sum += partial.values[i][j]; });
    }
  } else {
    // The chain of dependent products is the critical path, so a stage is queued before the last has ended.
    begin_products(sums);
    for (int fill = 0, previous = 0; fill < ring.fills;
         ++fill, previous = at.place, at.advance(ring.stages)) {
      filled[at.place].wait(at.turns);
      begin_products();
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) start_box(sums, at.place, box);
      commit_products();
      await_products<1>();
      if (fill > 0) release(previous);
    }
    await_products<0>(sums);
  }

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
Kernel bind_product(const Device& device, const Linear& op, const RowRunsOf& runs) {
  const int64_t count = runs.slots() * ceil_div(op.out.cols, kCols);
  Ring<kCols> ring{.tokens = static_cast<int>(runs.longest)};
  ring.fills = ceil_div(op.x.row_bytes(), ring.kBoxes * kBoxBytes);

  // A block leaves half of the shared memory to another, of this product or the next. It takes all if FP8's
  // second accumulator leaves no registers for another, or if half is too shallow a ring and the blocks fit
  // anyway.
  constexpr int kHalf = 104 << 10;
  const bool alone =
      (kGroups > 1 && op.x_scales) || (kHalf / ring.stage_bytes() < 4 && count <= device.multiprocessors);
  ring.stages = std::min({(alone ? 2 * kHalf : kHalf) / ring.stage_bytes(), ring.fills, kMostStages});
  const Grid grid{blocks(count), kGroups * kWarpgroup + kWave,
                  ring.stages * ring.stage_bytes() + kBoxAlignment};
  return bind_kernel("wgmma_" + std::to_string(ring.tokens) + "x" + std::to_string(kCols), device,
                     op.x_scales ? product<Fp8, kGroups, kCols> : product<Bf16, kGroups, kCols>, grid,
                     BoxesOf{op.x, ring.tokens, ring.kBoxes}, BoxesOf{op.weight, kCols, ring.kBoxes}, runs,
                     op, op.out, ring);
}

}  // namespace

bool is_small_product(const Device& device, const Linear& op) {
  return !op.offsets &&
         ceil_div(op.out.rows, kGroupRows) * ceil_div(op.out.cols, 64) <= device.multiprocessors;
}

Kernel prepare_wgmma_product(const Device& device, const Linear& op) {
  RowRunsOf runs{op.offsets, op.out.rows, 2 * kSkinnyRows};
  const int64_t mean_tokens = ceil_div(op.out.rows, runs.experts());
  if (mean_tokens > kSkinnyRows && !is_small_product(device, op))
    return bind_product<2, 128>(device, op, runs);

  // One run should hold most experts' tokens, though some experts have well over the mean.
  runs.longest = std::min(round_up(op.offsets ? 2 * mean_tokens : mean_tokens, 8), kSkinnyRows);

  // Every block reads all of its tokens, so more of them call for wider blocks, as long as most
  // multiprocessors get one. So do narrow blocks too many to run at once, since each is slow to start.
  const int64_t busy_runs = op.offsets ? std::min(op.out.rows, runs.experts()) : runs.slots();
  const auto suits = [&](int64_t cols) {
    const int64_t busy_blocks = busy_runs * (op.out.cols / cols);
    return busy_blocks > device.multiprocessors ||
           (cols <= 4 * runs.longest && busy_blocks >= device.multiprocessors * 2 / 3);
  };
  if (suits(128)) return bind_product<1, 128>(device, op, runs);
  if (suits(64)) return bind_product<1, 64>(device, op, runs);
  if (suits(32)) return bind_product<1, 32>(device, op, runs);
  return bind_product<1, 16>(device, op, runs);
}

}  // namespace tonic::gpu
