// The widening GEMM for a few tokens, on mma.sync, in the order of widening.cuh.
//
// A block takes some rows of one expert's weights for a few tokens, and streams both through shared memory
// with cp.async.
//
// Blocks stay where there was room when they were admitted, and the fullest SM sets the time. So the router
// admits this kernel, and this kernel the next, only once those before are leaving.
//
// With SwiGLU, each sixteen rows are eight gates and their ups, so that a lane ends up with both.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/widening.cuh"
#include "backend/gpu/cuda/ptx/mma.cuh"

namespace tonic::gpu {
namespace {

using namespace widening;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;
constexpr int kWarpRows = 16;

// Both operands are placed so that the eight lanes of two rows read different banks.
template <class Loader, int kRows, int kTokens>
struct Stage {
  uint4 codes[kRows][kStageChunks];
  uint4 inputs[kTokens][kStageChunks * kOctets<Loader> + kRoundChunks];

  __device__ uint4& chunk_of(int row, int chunk) { return codes[row][chunk ^ row % 2 * kRoundChunks]; }

  // The eight inputs that meet one octet of a chunk.
  __device__ uint4& inputs_of(int token, unsigned chunk, int octet) {
    return inputs[token]
                 [(chunk / kRoundChunks * kOctets<Loader> + octet) * kRoundChunks + chunk % kRoundChunks];
  }
};

// A byte of scale for each chunk is too little to copy by stages. Those of eight rows are consecutive, and
// are kept with what comes before them in their first 16 bytes. This is how many times 16 bytes that takes.
__host__ __device__ int kept_scale_units(int chunks) {
  return ceil_div(8 * chunks + 2 * kStageChunks, 16) + 1;
}

// Adds one chunk from each lane to a warp's sums.
template <class Loader, bool kIsUsual, class Sums, class Scale, class Inputs>
__device__ __forceinline__ void add_chunks(Sums& sums, const uint4 (&codes)[Sums::kMyRows],
                                           const Scale (&scales)[Sums::kMyRows], Inputs inputs) {
#pragma unroll
  for (int octet = 0; octet < kOctets<Loader>; ++octet) {
    uint32_t left[2][4];
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i)
      widen_octet<kIsUsual>(left, i, codes[i], octet, Loader(scales[i]));
#pragma unroll
    for (int n = 0; n < Sums::kMyCols / 2; ++n) {
      const uint4 right = inputs(Sums::row(n), octet);
      add_half_block(sums, 0, n, left[0], {right.x, right.y});
      add_half_block(sums, 0, n, left[1], {right.z, right.w});
    }
  }
}

// A block's warps take both halves of K in turn, or are split in two, for one half each.
template <class WeightLoader, int kMostTokens, int kStageCount, int kSplitCount = 1>
struct Shape {
  using Loader = WeightLoader;
  static constexpr int kTokens = kMostTokens;
  static constexpr int kStages = kStageCount;
  static constexpr int kSplits = kSplitCount;
  static constexpr int kSplitWarps = kWarps / kSplits;
  static constexpr int kSplitThreads = kSplitWarps * kWave;
  static constexpr int kRows = kSplitWarps * kWarpRows;

  using Sums = WarpTile<kWarpRows, std::max(kTokens, 8)>;
  using Stages = Stage<Loader, kRows, kTokens>[kSplits][kStages];

  static int shared_bytes(int chunks) {
    return sizeof(Stages) +
           (Loader::kScalesEachChunk ? kWarps * Sums::kMyRows * kept_scale_units(chunks) * sizeof(uint4) : 0);
  }
};

// A thread block's rows of the weights.
template <class Loader>
struct WeightRows {
  const Operands<Loader>& op;
  int expert;
  int first;

  __device__ int output(unsigned row) const {
    return op.gated ? (first + row) / 16 * 8 + row % 8 : first + row;
  }

  __device__ int operator[](unsigned row) const { return op.weight_row(expert, output(row), row / 8 % 2); }
};

// By a warp, for eight rows from `row` on. Gives the place of the scales of this lane's.
__device__ __forceinline__ const uint8_t* start_copy_of_scales(uint4* kept, Matrix<uint8_t> scales, int row) {
  const int chunks = scales.cols;
  const int64_t first = int64_t{row} * chunks;
#pragma unroll 1
  for (int unit = lane_index(); unit < kept_scale_units(chunks); unit += kWave) {
    const int64_t offset = (first / 16 + unit) * 16;
    start_small_copy(kept + unit, scales.data + offset,
                     std::clamp<int64_t>(scales.rows * chunks - offset, 0, 16));
  }
  return reinterpret_cast<const uint8_t*>(kept) + first % 16 + lane_index() / kRoundChunks * chunks;
}

// Adds a stage, whose first chunk is `first`, to the sums of a warp's rows from `first_row` on. The
// columns of tokens that do not exist hold anything, and are dropped.
template <class Loader, class Sums, int kRows, int kTokens>
__device__ __forceinline__ void add_stage(Sums& sums, const Operands<Loader>& op,
                                          Stage<Loader, kRows, kTokens>& stage, int first_row,
                                          const typename Loader::Scale* const (&row_scales)[Sums::kMyRows],
                                          int first) {
  const auto my_chunk = [](int b) { return b * kRoundChunks + lane_index() % kRoundChunks; };
  uint4 codes[kStageRounds][Sums::kMyRows];
  decltype(+*row_scales[0]) scales[kStageRounds][Sums::kMyRows];  // Promoted, since a register holds no less.
  bool are_usual = true;
#pragma unroll
  for (int b = 0; b < kStageRounds; ++b) {
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i) {
      codes[b][i] = stage.chunk_of(first_row + Sums::row(i), my_chunk(b));
      const int chunk = first + my_chunk(b);
      scales[b][i] = Loader::kScalesEachChunk ? row_scales[i][chunk] : op.scale_of(row_scales[i], chunk);
      are_usual &= Loader::is_usual(scales[b][i]);
    }
  }
  const auto add = [&]<bool kIsUsual>(std::bool_constant<kIsUsual>) {
#pragma unroll
    for (int b = 0; b < kStageRounds; ++b) {
      add_chunks<Loader, kIsUsual>(sums, codes[b], scales[b], [&](unsigned token, int octet) {
        return stage.inputs_of(token % kTokens, my_chunk(b), octet);
      });
    }
  };
  // Widening is most of the work.
  if (!Loader::kScalesEachChunk || __all_sync(~0U, are_usual)) return add(std::true_type{});
  add(std::false_type{});
}

template <class Shape>
__global__ void __launch_bounds__(kThreads)
    widening_gemm(const __grid_constant__ Operands<typename Shape::Loader> op, RowRuns runs) {
  using Loader = typename Shape::Loader;
  using Sums = typename Shape::Sums;
  auto& all_stages = shared_memory<typename Shape::Stages>();
  wait_for_earlier_kernels();
  const RowRun run = runs[blockIdx.x % runs.slots()];
  if (run.count == 0) return;

  const WeightRows<Loader> rows{op, run.expert, static_cast<int>(blockIdx.x / runs.slots() * Shape::kRows)};
  const int split = Shape::kSplits == 1 ? 0 : wave_index() / Shape::kSplitWarps;
  const int warp = wave_index() % Shape::kSplitWarps;
  const int first_row = warp * kWarpRows;
  const int chunks = op.chunks();
  const int half_steps = stages_in_half(chunks);
  const auto first_chunk_in = [&](int step) { return (split * half_steps + step) * kStageChunks; };
  auto& stages = all_stages[split];

  const typename Loader::Scale* scales[Sums::kMyRows];
  RowFinish finishes[Sums::kMyRows];
#pragma unroll
  for (int i = 0; i < Sums::kMyRows; ++i) {
    if constexpr (Loader::kScalesEachChunk) {
      uint4* kept = reinterpret_cast<uint4*>(&all_stages + 1) +
                    (wave_index() * Sums::kMyRows + i) * kept_scale_units(chunks);
      scales[i] = start_copy_of_scales(kept, op.scales, rows[first_row + 8 * i]);
    } else {
      scales[i] = op.scales[rows[first_row + Sums::row(i)]];
    }
    finishes[i] = op.finish_of(rows[first_row + Sums::row(i)]);
  }

  const int copied_chunk = threadIdx.x % kStageChunks;
  const auto copied_row = [](int i) {
    return (i * Shape::kSplitThreads + threadIdx.x % Shape::kSplitThreads) / kStageChunks;
  };
  const uint4* copied_codes[Shape::kRows * kStageChunks / Shape::kSplitThreads];
#pragma unroll
  for (int i = 0; i < std::size(copied_codes); ++i)
    copied_codes[i] = op.codes[rows[copied_row(i)]] + copied_chunk;
  const auto load = [&](int step, int stage) {
    const int first = first_chunk_in(step);
#pragma unroll
    for (int i = 0; i < std::size(copied_codes); ++i) {
      start_small_copy(&stages[stage].chunk_of(copied_row(i), copied_chunk), copied_codes[i] + first,
                       first + copied_chunk < chunks ? 16 : 0);
    }
    const int chunk = lane_index() / kOctets<Loader>;
    if (kStageChunks * kOctets<Loader> < kWave && chunk >= kStageChunks) return;
#pragma unroll 1
    for (int token = warp; token < run.count; token += Shape::kSplitWarps) {
      start_small_copy(&stages[stage].inputs_of(token, chunk, lane_index() % kOctets<Loader>),
                       op.x[run.first + token] + first * Loader::kChunkValues + 8 * lane_index(),
                       first + chunk < chunks ? 16 : 0);
    }
  };

  Sums sums{};
  Sums other_half{};
  const int steps = 2 * half_steps / Shape::kSplits;
  pipeline<Shape::kStages>(0, steps, load, [&](int step, int stage) {
    if (step + 2 >= steps) admit_next_kernel();
    if (Shape::kSplits == 1 && step == half_steps) other_half = std::exchange(sums, {});
    add_stage(sums, op, stages[stage], first_row, scales, first_chunk_in(step));
  });
  if constexpr (Shape::kSplits == 2) {
    __shared__ Sums handed[Shape::kSplitThreads];
    if (split == 1) handed[threadIdx.x % Shape::kSplitThreads] = sums;
    __syncthreads();
    if (split == 1) return;
    other_half = handed[threadIdx.x];
  }

  sums.for_each([&](float, int i, int j) {
    const int output = rows.output(first_row + Sums::row(i));
    if (output >= op.out.cols || Sums::col(j) >= run.count || (op.gated && i != 0)) return;
    const auto result = [&](int row) {
      return joined<Loader, 1>({sums.values[row][j]}, {other_half.values[row][j]}, finishes[row]);
    };
    store(op.out[run.first + Sums::col(j)] + output,
          op.gated ? Gated<1>(result(i), result(1), op.glu).value() : result(i));
  });
}

template <class Shape>
Kernel bind_gemm(const Device& device, const FusedLinear& fused) {
  const Linear& op = fused.linear;
  const RowRunsOf runs{op.offsets, op.x.rows, Shape::kTokens};
  const Grid grid{blocks(runs.slots() * ceil_div(op.out.cols, Shape::kRows)), kThreads,
                  Shape::shared_bytes(op.x.cols / Shape::Loader::kChunkValues)};
  leave_shared_for_others(widening_gemm<Shape>);
  return bind_kernel("widening_" + std::to_string(Shape::kTokens) + "x" + std::to_string(Shape::kRows),
                     device, widening_gemm<Shape>, grid, fused, runs);
}

}  // namespace

bool fits_widening_gemm(const FusedLinear& fused) {
  constexpr int64_t kMostScaleBytes = 896;  // Of a row, where a block keeps them all.
  const Linear& op = fused.linear;
  return op.weight.scales && op.x.dtype == DType::bf16 && op.weight.row_bytes() % sizeof(uint4) == 0 &&
         (op.weight.encoding != kMxfp4 || op.weight.scales.cols <= kMostScaleBytes) &&
         !fused.has_prologue() && !fused.rope.out && !(fused.glu.out && op.out);
}

// A byte for each value is enough traffic that a block needs deep stages, and all the blocks that it can get.
Kernel prepare_widening_gemm(const Device& device, const FusedLinear& fused) {
  const Linear& op = fused.linear;
  const int64_t rows = op.x.rows;
  if (rows > (op.offsets ? 12 * op.experts() : kSkinnyRows) && op.out.cols % 2 == 0)
    return prepare_many_tokens(device, fused);
  const bool is_few = rows <= (op.offsets ? 4 * op.experts() : 8);
  return for_widening_loader(op.weight.encoding, [&]<class Loader>(std::type_identity<Loader>) {
    if constexpr (Loader::kChunkValues == sizeof(uint4)) {
      return is_few ? bind_gemm<Shape<Loader, 8, 6, 2>>(device, fused)
                    : bind_gemm<Shape<Loader, 16, 4, 2>>(device, fused);
    } else {
      const int64_t warps = rows * ceil_div(op.out.cols, kWarpRows);
      if (2 * rows <= op.experts() && warps < 2 * kWarps * device.multiprocessors)
        return bind_gemm<Shape<Loader, 2, 3, 2>>(device, fused);
      return is_few ? bind_gemm<Shape<Loader, 8, 4>>(device, fused)
                    : bind_gemm<Shape<Loader, 16, 3>>(device, fused);
    }
  });
}

}  // namespace tonic::gpu
