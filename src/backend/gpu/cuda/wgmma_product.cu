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
// requested while the kernel before is still running.

#include "backend/gpu/cuda/hopper.cuh"
#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"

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

// Walks round the ring, counting laps, which are the barriers' phases.
struct Cursor {
  int stage = 0;
  int lap = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, ++lap;
  }
};

template <class T, int kGroups, int kCols>
__global__ void __launch_bounds__(kGroups* kWarpgroup + kWave)
    product(const __grid_constant__ TensorMap x, const float* x_scales,
            const __grid_constant__ TensorMap weight, const float* weight_scales, Matrix<Bf16> out,
            Ring<kCols> ring) {
  using Sums = GroupTile<kCols>;
  constexpr int kBoxes = Ring<kCols>::kBoxes;
  constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  __shared__ Barrier filled[kMostStages];
  __shared__ Barrier drained[kMostStages];
  extern __shared__ std::byte unaligned[];
  const uint32_t base = round_up(shared_address(unaligned), kBoxAlignment);

  const int token_tiles = ceil_div(out.rows, kGroups * Sums::kRows);
  const int first_token = blockIdx.x % token_tiles * kGroups * Sums::kRows;
  const int first_output = blockIdx.x / token_tiles * kCols;
  const int group =
      shuffle(threadIdx.x / kWarpgroup, 0);  // The shuffle tells the compiler that it is uniform.

  if (threadIdx.x < ring.stages) {
    filled[threadIdx.x].init(1);
    drained[threadIdx.x].init(kGroups * kWarpgroup / kWave);
  }
  __syncthreads();
  admit_next_kernel();

  if (group == kGroups) {
    if (lane_index() != 0) return;
    const auto request_weights = [&](int fill, int stage) {
      filled[stage].arrive_expecting(ring.stage_bytes());
      for (int box = 0; box < kBoxes; ++box) {
        copy_box(base + ring.weight_offset(stage, box), weight, first_output,
                 (fill * kBoxes + box) * kBoxBytes, filled[stage],
                 token_tiles == 1 ? Reuse::never : Reuse::normal);
      }
    };
    for (int stage = 0; stage < ring.stages; ++stage) request_weights(stage, stage);
    wait_for_earlier_kernels();

    Cursor at;
    for (int fill = 0; fill < ring.fills; ++fill, at.advance(ring.stages)) {
      if (at.lap > 0) {
        drained[at.stage].wait(at.lap - 1);
        request_weights(fill, at.stage);
      }
      for (int box = 0; box < kBoxes; ++box) {
        copy_box(base + ring.x_offset(at.stage, box), x, first_token, (fill * kBoxes + box) * kBoxBytes,
                 filled[at.stage]);
      }
    }
    return;
  }

  wait_for_earlier_kernels();
  Sums sums;
  Sums running[kFp8 ? kBoxes : 1];  // In bf16 one runs from start to end. In FP8 each box starts its own.
  Cursor at;
  for (int fill = 0; fill < ring.fills; ++fill, at.advance(ring.stages)) {
    filled[at.stage].wait(at.lap);
    begin_products(running);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const uint32_t tokens = base + ring.x_offset(at.stage, box) + group * Sums::kRows * kBoxBytes;
      const uint32_t weights = base + ring.weight_offset(at.stage, box);
#pragma unroll
      for (int step = 0; step < kBoxBytes; step += kStepBytes) {
        running[kFp8 ? box : 0].template add_step<T>(box_descriptor(tokens + step),
                                                     box_descriptor(weights + step),
                                                     /*keep=*/!kFp8 || step > 0);
      }
    }
    finish_products(running);
    if (lane_index() == 0) drained[at.stage].arrive();
    if constexpr (kFp8) {
      for (const Sums& partial : running) sums.values = sums.values + partial.values;
    }
  }
  if constexpr (!kFp8) sums = running[0];

#pragma unroll
  for (int i = 0; i < Sums::kCount; i += 2) {
    const int token = first_token + group * Sums::kRows + Sums::row(i);
    const int output = first_output + Sums::col(i);
    if (token >= out.rows || output >= out.cols) continue;
    const bool both = output + 1 < out.cols;
    Floats<2> pair{sums.values[i], sums.values[i + 1]};
    if (kFp8) pair = pair * Floats<2>{weight_scales[output], weight_scales[output + both]} * x_scales[token];
    if (out.cols % 2 == 0) {
      store(out[token] + output, pair);
    } else {
      out[token][output] = Bf16(pair[0]);
      if (both) out[token][output + 1] = Bf16(pair[1]);
    }
  }
}

template <int kGroups, int kCols>
Kernel bind_product(const Device& device, const Linear& op) {
  constexpr int kTokens = kGroups * GroupTile<kCols>::kRows;
  // A skinny block leaves room for one of the next product's beside it.
  constexpr int kSharedBytes = (kGroups == 1 ? 104 : 200) * 1024;

  Ring<kCols> ring{.tokens = kGroups == 1 ? static_cast<int>(round_up(op.x.rows, 8)) : kTokens};
  ring.fills = ceil_div(op.x.row_bytes(), ring.kBoxes * kBoxBytes);
  ring.stages = std::min({kSharedBytes / ring.stage_bytes(), ring.fills, kMostStages});
  const Grid grid{blocks(ceil_div(op.out.rows, kTokens) * ceil_div(op.out.cols, kCols)),
                  kGroups * kWarpgroup + kWave, ring.stages * ring.stage_bytes() + kBoxAlignment};
  return gpu::bind("wgmma_" + std::to_string(kTokens) + "x" + std::to_string(kCols), device,
              op.x_scales ? product<Fp8, kGroups, kCols> : product<Bf16, kGroups, kCols>, grid,
              BoxesOf{op.x, ring.tokens}, op.x_scales, BoxesOf{op.weight, kCols}, op.weight_scales, op.out,
              ring);
}

}  // namespace

Kernel prepare_wgmma(const Device& device, const Linear& op) {
  if (op.out.rows > kSkinnyRows) return bind_product<2, 128>(device, op);

  // Every block reads all of x, so more tokens call for wider blocks, as long as most multiprocessors get
  // one.
  const auto suits = [&](int64_t cols) {
    return cols <= std::max<int64_t>(32, 4 * op.out.rows) &&
           op.out.cols / cols >= device.multiprocessors * 2 / 3;
  };
  if (suits(128)) return bind_product<1, 128>(device, op);
  if (suits(64)) return bind_product<1, 64>(device, op);
  if (suits(32)) return bind_product<1, 32>(device, op);
  return bind_product<1, 16>(device, op);
}

}  // namespace tonic::gpu
