// Experts' products with MXFP4 weights for a few tokens, on mma.sync, in the order of mxfp4.cuh.
//
// A block takes some rows of one expert's weights for a few routes, and streams both through shared memory.
//
// Blocks stay where there was room when they were admitted, and the fullest multiprocessor sets the time. So
// the router admits this kernel, and this kernel the next, only once those before are leaving.
//
// With SwiGLU, each sixteen rows are eight gates and their ups, so that a lane ends up with both.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/cuda/mxfp4.cuh"
#include "backend/gpu/cuda/residency.cuh"
#include "backend/gpu/products.cuh"

namespace tonic::gpu {
namespace {

using namespace mxfp4;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;
constexpr int kWarpRows = 16;

// Both operands are placed so that the eight lanes of two rows read different banks.
template <int kRows, int kTokens>
struct Stage {
  uint4 codes[kRows][kStageBlocks];
  uint4 inputs[kTokens][kStageBlocks * kWordsInBlock + kRoundBlocks];

  __device__ uint4& block_of(int row, int block) { return codes[row][block ^ row % 2 * kRoundBlocks]; }

  // The eight inputs that meet one word of a block's codes.
  __device__ uint4& inputs_of(int token, unsigned block, int word) {
    return inputs[token][(block / kRoundBlocks * kWordsInBlock + word) * kRoundBlocks + block % kRoundBlocks];
  }
};

// Exponents are too few to copy by stages. Those of eight rows are consecutive, and are kept with what comes
// before them in their first 16 bytes.
__host__ __device__ int exponent_chunks(int block_count) {
  return ceil_div(8 * block_count + 2 * kStageBlocks, 16) + 1;
}

// Adds one MXFP4 block from each lane to a warp's sums.
template <bool kIsUsual, class Sums, class Inputs>
__device__ __forceinline__ void add_blocks(Sums& sums, const uint4 (&codes)[Sums::kMyRows],
                                           const uint32_t (&exponents)[Sums::kMyRows], Inputs inputs) {
#pragma unroll
  for (int word = 0; word < kWordsInBlock; ++word) {
    uint32_t left[2][4];
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i)
      widen_word<kIsUsual>(left, i, codes[i], word, BlockScale(exponents[i]));
#pragma unroll
    for (int n = 0; n < Sums::kMyCols / 2; ++n) {
      const uint4 right = inputs(Sums::row(n), word);
      add_half_block(sums, 0, n, left[0], {right.x, right.y});
      add_half_block(sums, 0, n, left[1], {right.z, right.w});
    }
  }
}

// A block's warps are one team, which takes both halves of the inner dimension, or a team for each.
template <int kMostTokens, int kStageCount, int kTeamCount = 1>
struct Shape {
  static constexpr int kTokens = kMostTokens;
  static constexpr int kStages = kStageCount;
  static constexpr int kTeams = kTeamCount;
  static constexpr int kTeamWarps = kWarps / kTeams;
  static constexpr int kTeamThreads = kTeamWarps * kWave;
  static constexpr int kRows = kTeamWarps * kWarpRows;

  using Sums = WarpTile<kWarpRows, std::max(kTokens, 8)>;
  using Stages = Stage<kRows, kTokens>[kTeams][kStages];

  static int shared_bytes(int block_count) {
    return sizeof(Stages) + kWarps * Sums::kMyRows * exponent_chunks(block_count) * sizeof(uint4);
  }
};

// A thread block's rows of the weights.
struct WeightRows {
  const Operands& op;
  int expert;
  int first;

  __device__ int output(unsigned row) const {
    return op.gated ? (first + row) / 16 * 8 + row % 8 : first + row;
  }

  __device__ int operator[](unsigned row) const { return op.weight_row(expert, output(row), row / 8 % 2); }
};

// By a warp, for eight rows from `row` on. Gives the place of the exponents of this lane's.
__device__ __forceinline__ const uint8_t* start_copy_of_exponents(uint4* kept, Matrix<uint8_t> exponents,
                                                                  int row) {
  const int block_count = exponents.cols;
  const int64_t first = int64_t{row} * block_count;
#pragma unroll 1
  for (int chunk = lane_index(); chunk < exponent_chunks(block_count); chunk += kWave) {
    const int64_t offset = (first / 16 + chunk) * 16;
    start_small_copy(kept + chunk, exponents.data + offset,
                     std::clamp<int64_t>(exponents.rows * block_count - offset, 0, 16));
  }
  return reinterpret_cast<const uint8_t*>(kept) + first % 16 + lane_index() / kRoundBlocks * block_count;
}

// Adds a stage, whose first MXFP4 block is `first`, to the sums of a warp's rows from `first_row` on. The
// columns of tokens that do not exist hold anything, and are dropped.
template <class Sums, int kRows, int kTokens>
__device__ __forceinline__ void add_stage(Sums& sums, Stage<kRows, kTokens>& stage, int first_row,
                                          const uint8_t* const (&row_exponents)[Sums::kMyRows], int first) {
  const auto my_block = [](int b) { return b * kRoundBlocks + lane_index() % kRoundBlocks; };
  uint4 codes[kStageRounds][Sums::kMyRows];
  uint32_t exponents[kStageRounds][Sums::kMyRows];
  uint32_t largest = 0;
#pragma unroll
  for (int b = 0; b < kStageRounds; ++b) {
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i) {
      codes[b][i] = stage.block_of(first_row + Sums::row(i), my_block(b));
      exponents[b][i] = row_exponents[i][first + my_block(b)];
      largest = max(largest, exponents[b][i]);
    }
  }
  const auto add = [&]<bool kIsUsual>(std::bool_constant<kIsUsual>) {
#pragma unroll
    for (int b = 0; b < kStageRounds; ++b) {
      add_blocks<kIsUsual>(sums, codes[b], exponents[b], [&](unsigned token, int word) {
        return stage.inputs_of(token % kTokens, my_block(b), word);
      });
    }
  };
  // Widening is most of the work.
  if (__all_sync(~0U, largest <= BlockScale::kUsual)) return add(std::true_type{});
  add(std::false_type{});
}

template <class Shape>
__global__ void __launch_bounds__(kThreads) product(const __grid_constant__ Operands op, RowRuns runs) {
  using Sums = typename Shape::Sums;
  auto& all_stages = shared_memory<typename Shape::Stages>();
  wait_for_earlier_kernels();
  const RowRun run = runs[blockIdx.x % runs.slots()];
  if (run.count == 0) return;

  const WeightRows rows{op, run.expert, static_cast<int>(blockIdx.x / runs.slots() * Shape::kRows)};
  const int team = Shape::kTeams == 1 ? 0 : wave_index() / Shape::kTeamWarps;
  const int warp = wave_index() % Shape::kTeamWarps;
  const int first_row = warp * kWarpRows;
  const int block_count = op.exponents.cols;
  const int half_steps = stages_in_half(block_count);
  const auto first_block_in = [&](int step) { return (team * half_steps + step) * kStageBlocks; };
  auto& stages = all_stages[team];

  const uint8_t* exponents[Sums::kMyRows];
  Bf16 biases[Sums::kMyRows] = {};
#pragma unroll
  for (int i = 0; i < Sums::kMyRows; ++i) {
    uint4* kept = reinterpret_cast<uint4*>(&all_stages + 1) +
                  (wave_index() * Sums::kMyRows + i) * exponent_chunks(block_count);
    exponents[i] = start_copy_of_exponents(kept, op.exponents, rows[first_row + 8 * i]);
    if (op.bias != nullptr) biases[i] = op.bias[rows[first_row + Sums::row(i)]];
  }

  const int copied_block = threadIdx.x % kStageBlocks;
  const auto copied_row = [](int i) {
    return (i * Shape::kTeamThreads + threadIdx.x % Shape::kTeamThreads) / kStageBlocks;
  };
  const uint4* copied_codes[Shape::kRows * kStageBlocks / Shape::kTeamThreads];
#pragma unroll
  for (int i = 0; i < std::size(copied_codes); ++i)
    copied_codes[i] = op.codes[rows[copied_row(i)]] + copied_block;
  const auto load = [&](int step, int stage) {
    const int first = first_block_in(step);
#pragma unroll
    for (int i = 0; i < std::size(copied_codes); ++i) {
      start_small_copy(&stages[stage].block_of(copied_row(i), copied_block), copied_codes[i] + first,
                       first + copied_block < block_count ? 16 : 0);
    }
    const int block = lane_index() / kWordsInBlock;
#pragma unroll 1
    for (int token = warp; token < run.count; token += Shape::kTeamWarps) {
      start_small_copy(&stages[stage].inputs_of(token, block, lane_index() % kWordsInBlock),
                       op.x[run.first + token] + first * kMxBlock + 8 * lane_index(),
                       first + block < block_count ? 16 : 0);
    }
  };

  Sums sums{};
  Sums other_half{};
  const int steps = 2 * half_steps / Shape::kTeams;
  pipeline<Shape::kStages>(0, steps, load, [&](int step, int stage) {
    if (step + 2 >= steps) admit_next_kernel();
    if (Shape::kTeams == 1 && step == half_steps) other_half = std::exchange(sums, {});
    add_stage(sums, stages[stage], first_row, exponents, first_block_in(step));
  });
  if constexpr (Shape::kTeams == 2) {
    __shared__ Sums handed[Shape::kTeamThreads];
    if (team == 1) handed[threadIdx.x % Shape::kTeamThreads] = sums;
    __syncthreads();
    if (team == 1) return;
    other_half = handed[threadIdx.x];
  }

  sums.for_each([&](float, int i, int j) {
    const int output = rows.output(first_row + Sums::row(i));
    if (output >= op.out.cols || Sums::col(j) >= run.count || (op.gated && i != 0)) return;
    const auto result = [&](int row) {
      return joined<1>({sums.values[row][j]}, {other_half.values[row][j]}, biases[row]);
    };
    store(op.out[run.first + Sums::col(j)] + output,
          op.gated ? Gated<1>(result(i), result(1), op.glu).value() : result(i));
  });
}

template <class Shape>
Kernel bind_product(const Device& device, const Linear& op) {
  const RowRunsOf runs{op.offsets, op.x.rows, Shape::kTokens};
  const Grid grid{blocks(runs.slots() * ceil_div(op.outputs(), Shape::kRows)), kThreads,
                  Shape::shared_bytes(op.weight_exponents.cols)};
  leave_shared_for_others(product<Shape>);
  return bind_kernel("mxfp4_" + std::to_string(Shape::kTokens) + "x" + std::to_string(Shape::kRows), device,
                     product<Shape>, grid, op, runs);
}

}  // namespace

Kernel prepare_mxfp4_product(const Device& device, const Linear& op) {
  const int64_t experts = op.offsets.rows - 1;
  const int64_t warps = op.x.rows * ceil_div(op.outputs(), kWarpRows);
  if (2 * op.x.rows <= experts && warps < 2 * kWarps * device.multiprocessors)
    return bind_product<Shape<2, 3, 2>>(device, op);
  if (op.x.rows <= 4 * experts) return bind_product<Shape<8, 4>>(device, op);
  if (op.x.rows <= 12 * experts || op.outputs() % 2 != 0) return bind_product<Shape<16, 3>>(device, op);
  return prepare_many_tokens(device, op);
}

}  // namespace tonic::gpu
