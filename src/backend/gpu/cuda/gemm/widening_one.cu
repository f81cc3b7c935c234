// The dense widening GEMM for one token, with any prologue and epilogue of a FusedLinear, in the order of
// widening.cuh.
//
// The work is shared out and the codes are streamed as in skinny.cu, which says why. But widening them takes
// more than one warp for each slab, so each of eight warps takes one part of a slab, on mma.sync. At the end
// of a tile, the first of a slab's warps adds up its parts.
//
// Shared memory has the stages' codes, then their scales, then the token.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/staged_scales.cuh"
#include "backend/gpu/cuda/ptx/mma.cuh"

namespace tonic::gpu::widening {
namespace {

constexpr int kConsumerWarps = kHolderThreads / kWave;
constexpr int kThreads = kHolderThreads + kWave;

using Sums = WarpTile<kSlabRows, 8>;  // Every column has the same token.

// By the whole block, which waits here for earlier kernels.
template <class Loader>
__device__ __forceinline__ void hold_token(const InputRows& inputs, uint4* held) {
  if (inputs.normalised) {
    InputRow<kNormRuns> token(inputs);
    wait_for_earlier_kernels();
    token.take(0, reinterpret_cast<Bf16*>(held), /*stores=*/blockIdx.x == 0);
    token.for_each(
        [&](int column, auto unit) { held[place_of<Loader>(column / 8)] = std::bit_cast<uint4>(unit); });
  } else {
    constexpr int kInFlight = 7;
    const auto* units = reinterpret_cast<const uint4*>(inputs.x.data);
    const int count = inputs.x.cols / 8;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
      uint4 mine[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < count) mine[i] = units[first + i * kThreads];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < count) held[place_of<Loader>(first + i * kThreads)] = mine[i];
      }
    }
  }
  __syncthreads();
}

template <class Loader>
__device__ __forceinline__ void add_round(Sums& sums, const uint4 (&chunks)[2], const Loader (&loaders)[2],
                                          const uint4* inputs) {
#pragma unroll
  for (int octet = 0; octet < kOctets<Loader>; ++octet) {
    uint32_t left[2][4];
    for (int i = 0; i < 2; ++i) widen_octet<false>(left, i, chunks[i], octet, loaders[i]);
    const uint4 right = inputs[octet * kRoundChunks + lane_index() % kRoundChunks];
    add_half_block(sums, 0, 0, left[0], {right.x, right.y});
    add_half_block(sums, 0, 0, left[1], {right.z, right.w});
  }
}

// By a slab's warps together. The result is for the first, whose lanes then have their rows in order.
template <class Loader>
__device__ __forceinline__ Sums add_parts(const Sums& mine, int tile, int warp) {
  __shared__ float2 handed[2][kConsumerWarps][kSlabPairs];  // Tiles take turns, so one barrier is enough.
  auto* parts = handed[tile % 2] + warp;
  if (lane_index() % kRoundChunks == 0) parts[0][my_row_of_eight()] = {mine.values[0][0], mine.values[1][0]};
  synchronize_warps<Loader::kParts * kWave>(1 + warp / Loader::kParts);
  Sums total{};
  if (warp % Loader::kParts > 0) return total;
#pragma unroll
  for (int part = 0; part < Loader::kParts; ++part) {
    const float2 pair = parts[part][Sums::row(0)];
    add_part<Loader>(total, {{{pair.x}, {pair.y}}});
  }
  return total;
}

// The registers leave room for the next GEMM's block, and one of decode attention.
template <class Loader>
__global__ void __maxnreg__(80)
    widening_one(const __grid_constant__ SlabMap codes, const __grid_constant__ ScaleMap scale_map,
                 const __grid_constant__ Weights<Loader> weights, const __grid_constant__ InputRows inputs,
                 const __grid_constant__ SlabOutputs outputs, const __grid_constant__ SkinnyPlan plan,
                 const __grid_constant__ ScalePlan scale_plan) {
  __shared__ SkinnyPipeline barriers;
  SkinnyPipeline& pipeline = *kept(&barriers);
  std::byte* stages = kept(&aligned_shared_memory<std::byte>());
  const StagedScales<Loader> scales(weights, scale_map, scale_plan, outputs.distance,
                                    stages + plan.stages * plan.stage_bytes);
  uint4* held = reinterpret_cast<uint4*>(stages + plan.stages * (plan.stage_bytes + scale_plan.stage_bytes));
  const int warp = shuffle(wave_index(), 0);
  const int slab = warp / Loader::kParts;  // In a tile.
  const int part = warp % Loader::kParts;
  const bool produces = warp == kConsumerWarps;

  admit_next_kernel();
  if (produces && lane_index() == 0) codes.prefetch();
  if (threadIdx.x < plan.stages) pipeline.init(threadIdx.x, kConsumerWarps);
  __syncthreads();

  const SkinnyProducer<1, kMostBoxes, true, StagedScales<Loader>> producer(codes, outputs, plan, pipeline,
                                                                           stages, scales);
  const RowRun run{.count = 1};
  SlabEpilogue<Loader, 8, 1> epilogue;
  const auto prepare_tile = [&](int tile) {
    if (part == 0 && slab < plan.slabs_in(tile)) epilogue.prepare(outputs, plan.first_slab(tile) + slab, run);
  };
  produces ? producer.start() : prepare_tile(0);
  hold_token<Loader>(inputs, held);
  if (produces) return producer.finish();

  const unsigned row = my_row_of_eight();
  PipelineState at;
#pragma unroll 1
  for (int tile = 0; tile < plan.tiles; ++tile) {
    if (tile > 0) prepare_tile(tile);
    const bool has_slab = slab < plan.slabs_in(tile);
    const int boxes = has_slab ? weights.chunks() / kBoxChunks : 0;
    const int output = outputs.first_of(plan.first_slab(tile) + slab) + row;
    Sums sums{};
#pragma unroll 1
    for (int k_tile = 0; k_tile < plan.k_tiles; ++k_tile, at.advance(plan.stages)) {
      pipeline.wait(at);
      const auto* stage = reinterpret_cast<const uint4(*)[2][kMostBoxes][kSlabPairs][kBoxChunks]>(
          stages + at.stage * plan.stage_bytes);
#pragma unroll
      for (int before = 0; before < kMostBoxes; before += Loader::kParts) {
        const int box = before + part;
        if (k_tile * kMostBoxes + box >= boxes) break;
#pragma unroll
        for (int round = 0; round < kBoxRounds; ++round) {
          const unsigned chunk = round * kRoundChunks + lane_index() % kRoundChunks;
          const auto codes_of = [&](int i) { return stage[slab][i][box][row][chunk ^ row]; };
          const auto loader_of = [&](int i) {
            return Loader(scales.at(at.stage, k_tile, output + i * outputs.distance,
                                    slab * kSlabRows + i * kSlabPairs + row, box * kBoxChunks + chunk));
          };
          const int first_chunk = k_tile * kStageChunks + box * kBoxChunks + round * kRoundChunks;
          add_round<Loader>(sums, {codes_of(0), codes_of(1)}, {loader_of(0), loader_of(1)},
                            held + first_chunk * kOctets<Loader>);
        }
      }
      __syncwarp();
      pipeline.release_by_warp<Reach::block>(at.stage);
    }
    if (!has_slab) continue;
    const Sums total = add_parts<Loader>(sums, tile, warp);
    if (part == 0) epilogue.finish(outputs, run, total);
  }
}

// The halves of shared memory differ more than skinny.cu's, so that a long token leaves three stages of int6.
constexpr int kLargerHalf = SkinnyPlan::kLargerHalf + 512;
constexpr int kSmallerHalf = SkinnyPlan::kSmallerHalf - 2048;

template <class Loader>
Kernel bind_one(const Device& device, const FusedLinear& fused) {
  const Linear& op = fused.linear;
  SkinnyPlan plan(device, op, kConsumerWarps / Loader::kParts, kMostBoxes);
  const ScalePlan scales(op.weight, kStageChunks * Loader::kChunkValues, plan.tile_slabs);
  const int room = plan.half_for(op) == SkinnyPlan::kLargerHalf ? kLargerHalf : kSmallerHalf;
  plan.fit_stages(room - op.x.row_bytes(), plan.stage_bytes + scales.stage_bytes, /*paced_bytes=*/50 << 10);
  const auto kernel = widening_one<Loader>;
  const int64_t distance = partner_distance(fused);
  leave_shared_for_others(kernel);
  return bind_kernel("widening_held", device, kernel,
                     {plan.grid(device, /*takes_half=*/true), kThreads, room + kBoxAlignment},
                     SlabsOf{op.weight, distance, kMostBoxes}, ScalesOf{op.weight.scales, distance, scales},
                     op.weight, fused, fused, plan, scales);
}

}  // namespace
}  // namespace tonic::gpu::widening

namespace tonic::gpu {

bool fits_widening_one(const FusedLinear& op) {
  constexpr int64_t kMostInputs = 20480;  // Which leave room for two stages of any encoding.
  const bool holds =
      op.has_prologue() ? holds_token(op) : op.linear.x.rows == 1 && op.linear.x.cols <= kMostInputs;
  return is_widened(op.linear) && !op.quantize.x && holds && fits_slabs(op);
}

Kernel prepare_widening_one(const Device& device, const FusedLinear& op) {
  return for_widening_loader(op.linear.weight.encoding, [&]<class Loader>(std::type_identity<Loader>) {
    return widening::bind_one<Loader>(device, op);
  });
}

}  // namespace tonic::gpu
