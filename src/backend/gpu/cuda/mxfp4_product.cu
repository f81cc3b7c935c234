// Experts' products with MXFP4 weights, which are widened in registers on their way to mma.sync.
//
// A block takes some rows of one expert's weights for up to kTokens routes, and streams both through shared
// memory. The weights are the left operand, and the four lanes that share a row each widen one whole MXFP4
// block of it. That permutes the inner dimension, in the same way for any number of tokens. Each output still
// has one accumulator.
//
// With SwiGLU, each sixteen rows are eight gates and their ups, so that a lane ends up with both.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/cuda/widen.cuh"
#include "backend/gpu/products.cuh"
#include "backend/gpu/swiglu.cuh"
#include "core/mxfp4.h"

namespace tonic::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;
constexpr int kStageBlocks = 8;  // MXFP4 blocks of each row in a stage.
constexpr int kLanesInRow = 4;
constexpr int kWordsInBlock = 4;

// Both operands are placed so that the eight lanes of two rows read different banks.
template <int kRows, int kTokens>
struct Stage {
  uint4 codes[kRows][kStageBlocks];
  uint4 inputs[kTokens][kStageBlocks * kWordsInBlock + kLanesInRow];

  __device__ uint4& block_of(int row, int block) { return codes[row][block ^ row % 2 * kLanesInRow]; }

  // The eight inputs that meet one word of a block's codes.
  __device__ uint4& inputs_of(int token, unsigned block, int word) {
    return inputs[token][(block / kLanesInRow * kWordsInBlock + word) * kLanesInRow + block % kLanesInRow];
  }
};

// Exponents are too few to copy by stages. Those of eight rows are consecutive, and are kept with what comes
// before them in their first 16 bytes.
__host__ __device__ int exponent_chunks(int block_count) {
  return ceil_div(8 * block_count + kStageBlocks, 16) + 1;
}

// Undoes widen_fp4()'s factor and applies a block's exponent. One product does both up to kUsual, which is
// far above any trained weight's.
struct BlockScale {
  static constexpr uint32_t kUsual = 128;
  static constexpr uint32_t kExponents = 0x00800080;

  uint32_t first;
  uint32_t second;

  __device__ explicit BlockScale(uint32_t exponent)
      : first(exponent == 0 ? 0 : (min(exponent, kUsual) + 126) * kExponents),
        second((max(exponent, kUsual) - 1) * kExponents) {}

  template <bool kIsUsual>
  __device__ uint32_t times(uint32_t pair) const {
    return kIsUsual ? multiply_pairs(pair, first) : multiply_pairs(multiply_pairs(pair, first), second);
  }
};

// Adds one MXFP4 block from each lane to a warp's sums.
template <bool kIsUsual, class Sums, class Inputs>
__device__ __forceinline__ void add_blocks(Sums& sums, const uint4 (&codes)[Sums::kMyRows],
                                           const uint32_t (&exponents)[Sums::kMyRows], Inputs inputs) {
#pragma unroll
  for (int word = 0; word < kWordsInBlock; ++word) {
    uint32_t left[Sums::kMyRows / 2][2][4];
#pragma unroll
    for (int i = 0; i < Sums::kMyRows; ++i) {
      const BlockScale scale(exponents[i]);
      const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
#pragma unroll
      for (int byte = 0; byte < 4; ++byte)
        left[i / 2][byte / 2][byte % 2 * 2 + i % 2] = scale.times<kIsUsual>(widen_fp4(words[word], byte));
    }
#pragma unroll
    for (int n = 0; n < Sums::kMyCols / 2; ++n) {
      const uint4 right = inputs(Sums::row(n), word);
#pragma unroll
      for (int m = 0; m < Sums::kMyRows / 2; ++m) {
        add_half_block(sums, m, n, left[m][0], {right.x, right.y});
        add_half_block(sums, m, n, left[m][1], {right.z, right.w});
      }
    }
  }
}

struct Operands {
  Matrix<Bf16> x;
  Matrix<uint4> codes;
  Matrix<uint8_t> exponents;
  Matrix<Bf16> out;
  LinearEpilogue<Bf16> finish;
  GluShape glu;
  bool gated;

  explicit Operands(const Linear& op)
      : x(op.x),
        codes(op.weight),
        exponents(op.weight_exponents),
        out(op.result()),
        finish(op),
        glu(op.glu),
        gated(op.gated) {
    codes.cols = exponents.cols;
  }
};

template <int kWarpRows, int kTokens, int kStages>
__global__ void __launch_bounds__(kThreads) product(const __grid_constant__ Operands op, RowRuns runs) {
  constexpr int kRows = kWarps * kWarpRows;
  using Sums = WarpTile<kWarpRows, kTokens>;
  auto& stages = shared_memory<Stage<kRows, kTokens>[kStages]>();
  begin_kernel();
  const RowRun run = runs[blockIdx.x % runs.slots()];
  if (run.count == 0) return;

  const int block_count = op.exponents.cols;
  const int width = op.out.cols;
  const auto output_of = [&, first = blockIdx.x / runs.slots() * kRows](unsigned row) -> int {
    return op.gated ? (first + row) / 16 * 8 + row % 8 : first + row;
  };
  const auto weight_row = [&](unsigned row) {
    return (op.gated ? 2 * run.expert + row / 8 % 2 : run.expert) * width + min(output_of(row), width - 1);
  };

  const int copied_block = threadIdx.x % kStageBlocks;
  const uint4* copied_codes[kRows * kStageBlocks / kThreads];
#pragma unroll
  for (int i = 0; i < std::size(copied_codes); ++i)
    copied_codes[i] = op.codes[weight_row((i * kThreads + threadIdx.x) / kStageBlocks)] + copied_block;
  const int chunks = exponent_chunks(block_count);
  uint4* kept_exponents = reinterpret_cast<uint4*>(&stages + 1) + wave_index() * Sums::kMyRows * chunks;
  const uint8_t* my_exponents[Sums::kMyRows];
#pragma unroll
  for (int i = 0; i < Sums::kMyRows; ++i, kept_exponents += chunks) {
    const int64_t row = weight_row(wave_index() * kWarpRows + 8 * i);
    const int64_t first = row * block_count;
    for (int chunk = lane_index(); chunk < chunks; chunk += kWave) {
      const int64_t offset = (first / 16 + chunk) * 16;
      start_small_copy(kept_exponents + chunk, op.exponents.data + offset,
                       std::clamp<int64_t>(op.exponents.rows * block_count - offset, 0, 16));
    }
    my_exponents[i] =
        reinterpret_cast<const uint8_t*>(kept_exponents) + first % 16 + Sums::row(0) * block_count;
  }

  const auto load = [&](int step, int stage) {
    const int first = step * kStageBlocks;
#pragma unroll
    for (int i = 0; i < std::size(copied_codes); ++i) {
      start_small_copy(&stages[stage].block_of((i * kThreads + threadIdx.x) / kStageBlocks, copied_block),
                       copied_codes[i] + first, first + copied_block < block_count ? 16 : 0);
    }
    const int block = lane_index() / kWordsInBlock;
#pragma unroll 1
    for (int token = wave_index(); token < run.count; token += kWarps) {
      start_small_copy(&stages[stage].inputs_of(token, block, lane_index() % kWordsInBlock),
                       op.x[run.first + token] + first * kMxBlock + 8 * lane_index(),
                       first + block < block_count ? 16 : 0);
    }
  };

  // The columns of tokens that do not exist hold anything, and are dropped.
  Sums sums{};
  const auto my_row = [](int i) { return wave_index() * kWarpRows + Sums::row(i); };
  pipeline<kStages>(0, ceil_div(block_count, kStageBlocks), load, [&](int step, int stage) {
    constexpr int kMyBlocks = kStageBlocks / kLanesInRow;
    const auto my_block = [](int b) { return b * kLanesInRow + lane_index() % kLanesInRow; };
    uint4 codes[kMyBlocks][Sums::kMyRows];
    uint32_t exponents[kMyBlocks][Sums::kMyRows];
    uint32_t largest = 0;
#pragma unroll
    for (int b = 0; b < kMyBlocks; ++b) {
#pragma unroll
      for (int i = 0; i < Sums::kMyRows; ++i) {
        codes[b][i] = stages[stage].block_of(my_row(i), my_block(b));
        exponents[b][i] = my_exponents[i][step * kStageBlocks + my_block(b)];
        largest = max(largest, exponents[b][i]);
      }
    }
    const auto add = [&]<bool kIsUsual>(std::bool_constant<kIsUsual>) {
#pragma unroll
      for (int b = 0; b < kMyBlocks; ++b) {
        add_blocks<kIsUsual>(sums, codes[b], exponents[b], [&](int token, int word) {
          return stages[stage].inputs_of(token, my_block(b), word);
        });
      }
    };
    // With few tokens, widening is most of the work.
    if (kTokens <= 16 && __all_sync(~0U, largest <= BlockScale::kUsual)) return add(std::true_type{});
    add(std::false_type{});
  });

  sums.for_each([&](float, int i, int j) {
    const int output = output_of(my_row(i));
    const int token = run.first + Sums::col(j);
    if (output >= width || Sums::col(j) >= run.count || (op.gated && i % 2 != 0)) return;
    const auto result = [&](int row) {
      return rounded<Bf16>(Floats<1>{op.finish(sums.values[row][j], token, weight_row(my_row(row)))});
    };
    store(op.out[token] + output, op.gated ? Gated<1>(result(i), result(i | 1), op.glu).value() : result(i));
  });
}

template <int kWarpRows, int kTokens, int kStages>
Kernel bind_product(const Device& device, const Linear& op) {
  constexpr int kRows = kWarps * kWarpRows;
  const RowRunsOf runs{op.offsets, op.x.rows, kTokens};
  const int bytes = kStages * sizeof(Stage<kRows, kTokens>) +
                    kRows / 8 * exponent_chunks(op.weight_exponents.cols) * sizeof(uint4);
  const Grid grid{blocks(runs.slots() * ceil_div(op.outputs(), kRows)), kThreads, bytes};
  return bind_kernel("mxfp4_" + std::to_string(kTokens) + "x" + std::to_string(kRows), device,
                     product<kWarpRows, kTokens, kStages>, grid, op, runs);
}

}  // namespace

Kernel prepare_mxfp4_product(const Device& device, const Linear& op) {
  const int64_t mean_tokens = ceil_div(op.x.rows, op.offsets.rows - 1);
  if (mean_tokens <= 4) return bind_product<16, 8, 4>(device, op);
  return mean_tokens <= 16 ? bind_product<16, 16, 3>(device, op) : bind_product<32, 64, 2>(device, op);
}

}  // namespace tonic::gpu
