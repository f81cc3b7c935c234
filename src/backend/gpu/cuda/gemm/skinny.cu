// A dense GEMM of up to 64 tokens, with any prologue and epilogue of a FusedLinear. mainloop.cuh has the
// order of summation.
//
// Each SM gets one block, and an equal run of slabs of 16 outputs, which it takes up to four at a time: a
// tile. One thread streams their weights through the pipeline, and a warpgroup multiplies. The weights are
// wgmma's operand A, of which it always reads 64 rows from shared memory, and that is what limits its speed.
// Slabs and tokens that do not exist are whatever lies there, and their sums are dropped.
//
// Several tokens come through the pipeline beside the weights. A single one is held whole instead: every
// block normalises and quantizes it for itself, which is quicker than waiting for a kernel to do that once.
//
// The GEMM is as fast as memory only if memory never rests, and several microseconds pass between one
// kernel's last load and the next one's first multiply. So with few tokens a block leaves half of the shared
// memory to the next kernel, which PDL starts early, and which fills its stages without waiting.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/skinny_producer.cuh"

namespace tonic::gpu {
namespace {

constexpr int kFewTokens = 8;
constexpr int kShallowPipeline = 4;

// Writes the token as wgmma reads it, and returns its scale. The swizzle follows from the address alone, so
// each box can be the first of eight rows whose others are the boxes after it.
template <class T>
__device__ __forceinline__ float hold_token(InputRow<kHolderRuns>& row, std::byte* held, int width,
                                            int k_tiles) {
  const auto put = [&]<class Run>(int column, const Run& run) {
    const unsigned byte = column * sizeof(T);
    *reinterpret_cast<Run*>(held + (byte ^ byte / kBoxBytes % 8 * 16)) = run;
  };
  float scale = 1;
  row.take(0, reinterpret_cast<Bf16*>(held), /*stores=*/blockIdx.x == 0);
  if constexpr (std::is_same_v<T, Fp8>) {
    scale = row.quantize(put);
  } else {
    row.for_each(put);
  }

  // Inputs past the end of the row meet weights of zero, and must not be NaN.
  const int past = width * sizeof(T) + 16 * threadIdx.x;
  if (past < k_tiles * kMostBoxes * kBoxBytes)
    *reinterpret_cast<uint4*>(held + past) = make_uint4(0, 0, 0, 0);
  publish_shared_writes();
  __syncthreads();
  return scale;
}

// For a few tokens, the registers leave room for a block of decode attention.
template <class Loader, int kTokens, int kBoxes, bool kHolds>
__global__ void __maxnreg__(kTokens <= kFewTokens ? 88 : 255)
    skinny_gemm(const __grid_constant__ SlabMap weights, const __grid_constant__ TensorMap x,
                const float* x_scales, Matrix<float> weight_scales, const __grid_constant__ InputRows inputs,
                const __grid_constant__ SlabOutputs outputs, const __grid_constant__ SkinnyPlan plan) {
  constexpr int kMine = kHolds ? 1 : WarpTile<16, kTokens>::kMyCols;
  __shared__ SkinnyPipeline barriers;
  SkinnyPipeline& pipeline = *kept(&barriers);
  std::byte* stages = kept(&aligned_shared_memory<std::byte>());
  std::byte* held = stages + plan.stages * plan.stage_bytes;
  const bool multiplies = warpgroup_index() == 0;
  const bool produces = threadIdx.x == kWarpgroup;

  if (kTokens <= kFewTokens) admit_next_kernel();
  if (produces) weights.prefetch();
  if (threadIdx.x < plan.stages) pipeline.init(threadIdx.x, kSlabsInTile);
  __syncthreads();

  const SkinnyProducer<kTokens, kBoxes, kHolds> producer(weights, outputs, plan, pipeline, stages);
  SlabEpilogue<Loader, kTokens, kMine> epilogue;
  const auto has_slab = [&](int tile) { return wave_index() < plan.slabs_in(tile); };
  const RowRun run{.count = static_cast<int>(outputs.out.rows)};
  BlockScales block_scales;
  const auto prepare_tile = [&](int tile) {
    if (has_slab(tile)) epilogue.prepare(outputs, plan.first_slab(tile) + wave_index(), run);
    if constexpr (Loader::kHasBlockScales) {
      const int first = outputs.first_of(plan.first_slab(tile) + (has_slab(tile) ? wave_index() : 0));
      block_scales = {weight_scales, first, first + outputs.distance};
      if (multiplies) block_scales.prefetch();
    }
  };
  prepare_tile(0);
  if (produces) producer.start();
  __syncwarp();

  Floats<kMine> scales{};
  if constexpr (kHolds) {
    InputRow<kHolderRuns> row(inputs);
    wait_for_earlier_kernels();
    scales[0] = hold_token<typename Loader::Element>(row, held, inputs.x.cols, plan.k_tiles);
  } else {
    if (produces) prefetch_map(x);
    wait_for_earlier_kernels();
    if (Loader::kIsFp8 && multiplies)
      scales = each<kMine>([&](int j) { return x_scales[epilogue.token(run, j)]; });
  }

  // With no room for the next GEMM, an earlier admission was slower.
  if (kTokens > kFewTokens) admit_next_kernel();
  if (produces) producer.finish(&x);
  if (!multiplies) return;

  constexpr int kTokenBox = (kHolds ? 1 : kTokens) * kBoxBytes;
  const auto locate = [&](int stage, int k_tile) {
    const std::byte* first = stages + stage * plan.stage_bytes;
    const std::byte* tokens =
        kHolds ? held + k_tile * kBoxes * kTokenBox : first + plan.stage_bytes - kBoxes * kTokenBox;
    return StageOperands{Descriptor(first, 0, kBoxes * kBoxAlignment), Descriptor(tokens), kBoxAlignment,
                         kTokenBox};
  };
  constexpr TileShape kShape{kTokens, kBoxes, kMostSkinnyStages, /*weights_are_a=*/true};
  Mainloop<Loader, kShape> mainloop(pipeline, plan.stages, plan.stages > kShallowPipeline);
#pragma unroll 1
  for (int tile = 0; tile < plan.tiles; ++tile) {
    if (tile > 0) prepare_tile(tile);
    const auto sums = mainloop.run(plan.k_tiles, block_scales, locate);
    if (has_slab(tile)) epilogue.finish(outputs, run, sums, scales);
  }
}

template <int kTokens, int kBoxes, bool kHolds>
Kernel bind_skinny(const Device& device, const FusedLinear& op) {
  const Linear& linear = op.linear;
  SkinnyPlan plan(device, linear, kSlabsInTile, kBoxes);
  plan.stage_bytes += SkinnyProducer<kTokens, kBoxes, kHolds>::kTokenBytes;

  // After the stages comes the held token, and in any case whatever the last stage's products read.
  const int held_bytes =
      std::max<int>(plan.k_tiles * kBoxes * kBoxBytes, op.pre_norm.x().row_bytes()) + kBoxAlignment;
  const int after = std::max(kHolds ? held_bytes : 0, kSlabsInTile * slab_bytes(kBoxes) - plan.stage_bytes);
  constexpr bool kTakesHalf = kTokens <= kFewTokens;
  const int room = kTakesHalf ? plan.half_for(linear) : plan.kLargerHalf + plan.kSmallerHalf;
  plan.fit_stages(room - after, plan.stage_bytes, /*paced_bytes=*/32 << 10);
  const Grid grid{plan.grid(device, kTakesHalf), kHolds ? kHolderThreads : kWarpgroup + kWave,
                  room + kBoxAlignment};
  return for_direct_loader(linear, [&]<class Loader>(Loader) {
    const auto kernel = skinny_gemm<Loader, kTokens, kBoxes, kHolds>;
    leave_shared_for_others(kernel);
    const BoxesOf tokens{kHolds ? linear.weight : linear.x, kTokens, kBoxes};  // A held token needs no map.
    return bind_kernel(kHolds ? "skinny_held" : "skinny_" + std::to_string(kTokens), device, kernel, grid,
                       SlabsOf{linear.weight, partner_distance(op), kBoxes}, tokens, linear.x.scales,
                       linear.weight.group_scales(), op, op, plan);
  });
}

}  // namespace

bool fits_skinny_gemm(const FusedLinear& op) {
  const Linear& linear = op.linear;
  return linear.x.rows <= kSkinnyRows && are_direct(linear.x, linear.weight, linear.out) && fits_slabs(op) &&
         (!op.has_prologue() || holds_token(op));
}

Kernel prepare_skinny_gemm(const Device& device, const FusedLinear& op) {
  const int64_t tokens = op.linear.x.rows;
  if (holds_token(op)) return bind_skinny<kFewTokens, kMostBoxes, true>(device, op);
  if (tokens <= kFewTokens) return bind_skinny<kFewTokens, kMostBoxes, false>(device, op);
  if (tokens <= 32) return bind_skinny<32, kMostBoxes, false>(device, op);

  // Whole tiles beside so many tokens would make the stages too few.
  const bool is_thin = op.linear.out.cols <= (kSlabsInTile - 1) * 2 * kSlabPairs * device.multiprocessors;
  return is_thin ? bind_skinny<64, kMostBoxes, false>(device, op)
                 : bind_skinny<64, kMostBoxes / 2, false>(device, op);
}

}  // namespace tonic::gpu
