// A dense product of up to 64 tokens on wgmma, in bf16 or FP8, with the other parts of a Projection.
//
// Each multiprocessor gets one block, and an equal run of slabs of 16 outputs, which it takes up to four at a
// time: a tile. One thread streams their weights through a ring of stages, and a warpgroup multiplies. The
// weights are wgmma's left operand, of which it always reads 64 rows from shared memory, and that is what
// limits its speed. Each output walks the inputs in order in one accumulator, which in FP8 is emptied into a
// float after every box. Slabs and tokens that do not exist are whatever lies there, and their sums are
// dropped.
//
// Several tokens come through the ring beside the weights. A single one is held whole instead: every block
// normalises and quantizes it for itself, which is quicker than waiting for a kernel to do that once.
//
// The product is as fast as memory only if memory never rests, and several microseconds pass between one
// kernel's last load and the next one's first product. So with few tokens a block leaves half of the shared
// memory to the next kernel, which fills its ring without waiting.

#include "backend/gpu/cuda/input_row.cuh"
#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/residency.cuh"
#include "backend/gpu/cuda/skinny_product.h"
#include "backend/gpu/cuda/skinny_ring.cuh"

namespace tonic::gpu {
namespace {

constexpr int kFewTokens = 8;
constexpr int kShallowRing = 4;
constexpr int kHolderThreads = 2 * kWarpgroup;
constexpr int kHolderRuns = 8;

// The same address, in a form that the compiler keeps in a register instead of working it out in every loop.
template <class T>
__device__ __forceinline__ T* kept(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(shuffle(shared_address(shared), 0)));
}

// Writes the token as wgmma reads it, and returns its scale. The swizzle follows from the address alone, so
// each box can be the first of eight rows whose others are the boxes after it.
template <class T>
__device__ __forceinline__ float hold_token(InputRow<kHolderRuns>& row, std::byte* held, int width,
                                            int fills) {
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
  if (past < fills * kMostBoxes * kBoxBytes) *reinterpret_cast<uint4*>(held + past) = make_uint4(0, 0, 0, 0);
  publish_shared_writes();
  __syncthreads();
  return scale;
}

// A Descriptor of rows that lie in groups of eight, this far apart.
template <int kGroupBytes>
struct Spread {
  uint32_t start;

  __device__ explicit Spread(const void* first) : start(shared_address(first) / 16) {}
  __device__ Spread operator+(int bytes) const {
    Spread moved = *this;
    moved.start += bytes / 16;
    return moved;
  }
  __device__ uint64_t bits() const { return uint64_t{1} << 62 | uint64_t{kGroupBytes / 16} << 32 | start; }
};

#define TONIC_NAMES_8 "%0,%1,%2,%3"
template <class T, bool kKeep, int kCols>
__device__ __forceinline__ void start_slab_step(WarpTile<16, kCols>& sums, auto a, auto b) {
  constexpr bool kAcrossA = false, kAcrossB = false;
  TONIC_DOT_STEP(8, "%4, %5, %6", "%7, %8")
  TONIC_DOT_STEP(32, "%16, %17, %18", "%19, %20")
  TONIC_DOT_STEP(64, "%32, %33, %34", "%35, %36")
}

// One tile's sums.
template <class T, int kTokens, int kBoxes, bool kHolds>
__device__ __forceinline__ WarpTile<16, kTokens> multiply(const SkinnyPlan& plan, RingBarriers& barriers,
                                                          const std::byte* stages, const std::byte* held,
                                                          Wheel& stage) {
  using Sums = WarpTile<16, kTokens>;
  constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  constexpr int kTokenBox = (kHolds ? 1 : kTokens) * kBoxBytes;
  const auto start_stage = [&](int fill, Sums* targets) {
    const std::byte* first = stages + stage.place * plan.stage_bytes;
    const Spread<kBoxes * kBoxAlignment> weights(first);
    const Spread<kBoxAlignment> x(kHolds ? held + fill * kBoxes * kTokenBox
                                         : first + plan.stage_bytes - kBoxes * kTokenBox);
    barriers.filled[stage.place].wait(stage.turns);
    begin_products();
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      start_slab_step<T, !kFp8>(targets[kFp8 ? box : 0], weights + box * kBoxAlignment, x + box * kTokenBox);
#pragma unroll
      for (int step = kStepBytes; step < kBoxBytes; step += kStepBytes)
        start_slab_step<T, true>(targets[kFp8 ? box : 0], weights + (box * kBoxAlignment + step),
                                 x + (box * kTokenBox + step));
    }
    commit_products();
  };
  const auto release = [&](int place) {
    if (lane_index() == 0) barriers.drained[place].arrive();
  };

  Sums sums{};
  if constexpr (kFp8) {
#pragma unroll 1
    for (int fill = 0; fill < plan.fills; ++fill, stage.advance(plan.stages)) {
      Sums partials[kBoxes];
      pin(partials);
      start_stage(fill, partials);
      await_products<0>(partials);
      release(stage.place);
      for (const Sums& partial : partials)
        sums.for_each([&](float& sum, int i, int j) { sum += partial.values[i][j]; });
    }
  } else {
    // The chain of dependent products is the critical path, so a deep ring queues a stage before the last has
    // ended.
    begin_products(sums);
    int previous = -1;
#pragma unroll 1
    for (int fill = 0; fill < plan.fills; ++fill, stage.advance(plan.stages)) {
      start_stage(fill, &sums);
      if (plan.stages <= kShallowRing) {
        await_products<0>();
        release(stage.place);
      } else {
        await_products<1>();
        if (previous >= 0) release(previous);
        previous = stage.place;
      }
    }
    await_products<0>(sums);
    if (previous >= 0) release(previous);
  }
  return sums;
}

// For a few tokens, the registers leave room for a block of decode attention.
template <class T, int kTokens, int kBoxes, bool kHolds>
__global__ void __maxnreg__(kTokens <= kFewTokens ? 88 : 255)
    skinny_product(const __grid_constant__ SlabMap weights, const __grid_constant__ TensorMap x,
                   const float* x_scales, const __grid_constant__ InputRows inputs,
                   const __grid_constant__ SkinnyOutputs outputs, const __grid_constant__ SkinnyPlan plan) {
  constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  constexpr int kMine = kHolds ? 1 : WarpTile<16, kTokens>::kMyCols;
  __shared__ RingBarriers ring;
  RingBarriers& barriers = *kept(&ring);
  std::byte* stages = kept(&aligned_shared_memory<std::byte>());
  std::byte* held = stages + plan.stages * plan.stage_bytes;
  const bool multiplies = warpgroup_index() == 0;
  const bool feeds = threadIdx.x == kWarpgroup;

  if (kTokens <= kFewTokens) admit_next_kernel();
  if (feeds) weights.prefetch();
  if (threadIdx.x < plan.stages) {
    barriers.filled[threadIdx.x].init(1);
    barriers.drained[threadIdx.x].init(kSlabsInTile);
  }
  __syncthreads();

  const Feeder<kTokens, kBoxes, kHolds> feeder(weights, outputs, plan, barriers, stages);
  SkinnyEpilogue<kTokens, kMine, kFp8> epilogue;
  const auto has_slab = [&](int tile) { return wave_index() < plan.slabs_in(tile); };
  if (has_slab(0)) epilogue.prepare(outputs, plan.first_slab(0) + wave_index());
  if (feeds) feeder.start();
  __syncwarp();

  Floats<kMine> scales{};
  if constexpr (kHolds) {
    InputRow<kHolderRuns> row(inputs);
    wait_for_earlier_kernels();
    scales[0] = hold_token<T>(row, held, inputs.x.cols, plan.fills);
  } else {
    if (feeds) prefetch_map(x);
    wait_for_earlier_kernels();
    if (kFp8 && multiplies) scales = each<kMine>([&](int j) { return x_scales[epilogue.token(outputs, j)]; });
  }

  // With no room for the next product, an earlier admission was slower.
  if (kTokens > kFewTokens) admit_next_kernel();
  if (feeds) feeder.finish(x);
  if (!multiplies) return;

  Wheel stage;
#pragma unroll 1
  for (int tile = 0; tile < plan.tiles; ++tile) {
    if (tile > 0 && has_slab(tile)) epilogue.prepare(outputs, plan.first_slab(tile) + wave_index());
    const auto sums = multiply<T, kTokens, kBoxes, kHolds>(plan, barriers, stages, held, stage);
    if (has_slab(tile)) epilogue.finish(outputs, sums, scales);
  }
}

// Two blocks of one product on a multiprocessor would halve each other's speed. Products that narrow and that
// widen take turns in a decoder, so the former ask for just over half of the shared memory, and leave the
// latter one place beside each. A router follows a narrowing product, and has too few blocks to meet its own.
constexpr int kLargerHalf = 113 << 10;
constexpr int kSmallerHalf = 109 << 10;
constexpr int kRouterSlabs = 16;

template <int kTokens, int kBoxes, bool kHolds>
Kernel bind_skinny(const Device& device, const Projection& op) {
  constexpr int kPacedBytes = 32 << 10;
  const Linear& linear = op.linear;
  SkinnyPlan plan;
  plan.slabs = linear.outputs() / (2 * kSlabPairs);
  plan.block_slabs = ceil_div(plan.slabs, device.multiprocessors);
  plan.tiles = ceil_div(plan.block_slabs, kSlabsInTile);
  plan.tile_slabs = ceil_div(plan.block_slabs, plan.tiles);
  plan.fills = ceil_div(linear.x.row_bytes(), kBoxes * kBoxBytes);
  plan.stage_bytes = plan.tile_slabs * slab_bytes(kBoxes) + Feeder<kTokens, kBoxes, kHolds>::kTokenBytes;
  plan.pace = std::max(kPacedBytes / plan.stage_bytes, 1);

  // After the stages comes the held token, and in any case whatever the last stage's products read.
  const int held_bytes =
      std::max<int>(plan.fills * kBoxes * kBoxBytes, op.norm.x.row_bytes()) + kBoxAlignment;
  const int after = std::max(kHolds ? held_bytes : 0, kSlabsInTile * slab_bytes(kBoxes) - plan.stage_bytes);
  const bool is_router = plan.slabs <= kRouterSlabs;
  const int half = linear.outputs() <= linear.x.cols && !is_router ? kLargerHalf : kSmallerHalf;
  const int room = kTokens <= kFewTokens ? half : kLargerHalf + kSmallerHalf;
  plan.stages = std::min({(room - after) / plan.stage_bytes, plan.tiles * plan.fills, kDeepestRing});

  // A multiprocessor with no block would take two of the next kernel's.
  const int64_t needed = ceil_div(plan.slabs, plan.block_slabs);
  const bool fills_device = room == half && needed > device.multiprocessors / 2;
  const Grid grid{blocks(fills_device ? device.multiprocessors : needed),
                  kHolds ? kHolderThreads : kWarpgroup + kWave, room + kBoxAlignment};
  const auto kernel = linear.x_scales ? skinny_product<Fp8, kTokens, kBoxes, kHolds>
                                      : skinny_product<Bf16, kTokens, kBoxes, kHolds>;
  leave_shared_for_others(kernel);
  return bind_kernel(kHolds ? "skinny_held" : "skinny_" + std::to_string(kTokens), device, kernel, grid,
                     SlabsOf{linear.weight, partner_distance(op), kBoxes}, BoxesOf{linear.x, kTokens, kBoxes},
                     linear.x_scales, op, op, plan);
}

}  // namespace

bool suits_skinny_product(const Linear& op) {
  return op.x.rows <= kSkinnyRows && !op.offsets && !(op.out && op.gated) &&
         op.result().dtype == DType::bf16 && op.x.dtype == op.weight.dtype &&
         op.outputs() % (2 * kSlabPairs) == 0 && op.x.row_bytes() % kBoxBytes == 0;
}

bool folds_input(const Projection& op) {
  const Tensor& x = op.linear.x;
  const bool starts_in_bf16 = op.quantize.out ? op.quantize.x.dtype == DType::bf16 : x.dtype == DType::bf16;
  return starts_in_bf16 && x.rows == 1 &&
         x.cols <= kHolderThreads * kRunLength * (op.norm.out ? kNormRuns : kHolderRuns);
}

// A norm on queries and keys needs whole heads.
bool folds_rotation(const Projection& op) {
  return op.rotation.cache && !op.rotation.q_gain && op.rotation.heads.dim % (2 * kSlabPairs) == 0;
}

Kernel prepare_skinny_product(const Device& device, const Projection& op) {
  const int64_t tokens = op.linear.x.rows;
  if (folds_input(op)) return bind_skinny<kFewTokens, kMostBoxes, true>(device, op);
  if (tokens <= kFewTokens) return bind_skinny<kFewTokens, kMostBoxes, false>(device, op);
  if (tokens <= 32) return bind_skinny<32, kMostBoxes, false>(device, op);

  // Whole tiles beside so many tokens would make the stages too few.
  const bool is_thin = op.linear.outputs() <= (kSlabsInTile - 1) * 2 * kSlabPairs * device.multiprocessors;
  return is_thin ? bind_skinny<64, kMostBoxes, false>(device, op)
                 : bind_skinny<64, kMostBoxes / 2, false>(device, op);
}

}  // namespace tonic::gpu
