// Experts' products with MXFP4 weights for many tokens, on wgmma, in the order of mxfp4.cuh.
//
// A first kernel permutes each token's inputs into that order. Persistent blocks then take tiles of 128 rows
// of one expert's weights, by up to 128 of its tokens. One warp streams the codes and another the tokens.
// Each of two warpgroups takes 64 rows, and widens the weights of two steps while those before are
// multiplied.
//
// A lane's two rows are a gate and its up, or else two neighbouring outputs.

#include "backend/gpu/cuda/mxfp4.cuh"
#include "backend/gpu/cuda/wgmma.cuh"
#include "backend/gpu/products.cuh"
#include "backend/gpu/steps.h"

namespace tonic::gpu::mxfp4 {
namespace {

constexpr int kConsumers = 2;  // Warpgroups.
constexpr int kConsumerThreads = kConsumers * kWarpgroup;
constexpr int kRows = kConsumers * kGroupRows;
constexpr int kMostTokens = 128;
constexpr int kTokensInCopy = 32;
constexpr int kRoundInputs = kRoundBlocks * kMxBlock;

// A block takes a token. Each 16 bytes of a round become the same pair of inputs from each of its blocks.
__global__ void __launch_bounds__(kMaxThreads) permute_inputs(Matrix<Bf16> x, Matrix<Bf16> permuted) {
  begin_kernel();
  for_my_columns<8>(permuted.cols, [&](unsigned column) {
    const auto pair_in = [&](int block) {
      const int input = column / kRoundInputs * kRoundInputs + block * kMxBlock + column % kRoundInputs / 4;
      return input < x.cols ? *reinterpret_cast<const uint32_t*>(x[blockIdx.x] + input) : 0;
    };
    *reinterpret_cast<uint4*>(permuted[blockIdx.x] + column) = {pair_in(0), pair_in(1), pair_in(2),
                                                                pair_in(3)};
  });
}

using Codes = BoxTile<kRows, kBoxBytes / 2>;  // A stage, counted as if it were of 16-bit elements.
using Inputs = BoxTile<kMostTokens, kRoundInputs>;

struct Layout {
  Channel<Codes, 5> codes;
  Channel<Inputs, 4> inputs;
};

// How many items of each channel a thread has seen.
struct Passed {
  unsigned codes = 0;
  unsigned inputs = 0;
};

__device__ __forceinline__ int rounds_of(const Operands& op) {
  return ceil_div(op.exponents.cols, kRoundBlocks);
}

// By a whole warp: calls visit(run, first output) for each of this block's tiles.
template <class Visit>
__device__ __forceinline__ void for_my_tiles(const Operands& op, const RowRuns& runs, Visit visit) {
  const int outputs = op.gated ? kRows / 2 : kRows;
  const int across = ceil_div(op.out.cols, outputs);
  const int count = shuffle(runs.used_slots(), 0) * across;  // So that the compiler knows the lanes to agree.
#pragma unroll 1
  for (int index = blockIdx.x; index < count; index += gridDim.x)
    visit(runs[index / across], index % across * outputs);
}

// Two lanes bring half of the rows each: with SwiGLU, the gates and the ups. Exponents are too few to copy,
// and are only brought as far as the L2 cache.
__device__ __forceinline__ void stream_codes(Layout& shared, Passed& passed, const Operands& op,
                                             const TensorMap& codes, int expert, int first_output) {
  const int half = lane_index();
  const int row = op.weight_row(expert, first_output, false) + half * (op.gated ? op.out.cols : kRows / 2);
  const auto exponents_from = [&](int64_t row) {
    return min(row, op.exponents.rows) * op.exponents.cols / 16 * 16;
  };
  if (const int bytes = exponents_from(row + kRows / 2) - exponents_from(row); half < 2 && bytes > 0)
    prefetch(op.exponents.data + exponents_from(row), bytes);
#pragma unroll 1
  for (int stage = 0; stage * kStageRounds < rounds_of(op); ++stage) {
    const auto [tile, filled] = shared.codes.reserve(passed.codes++);
    if (half < 2) copy_boxes(tile.boxes[0][half * kRows / 2], codes, row, stage, filled);
    __syncwarp();
    if (half == 0) filled.arrive_expecting(sizeof tile);
  }
}

// A lane for each copy. Tokens that do not exist are whatever lies there, and their sums are dropped.
__device__ __forceinline__ void stream_inputs(Layout& shared, Passed& passed, const Operands& op,
                                              const TensorMap& permuted, const RowRun& run) {
  constexpr int kBoxes = Inputs::kBoxes;
  const int copies = ceil_div(run.count, kTokensInCopy) * kBoxes;
  const int token = lane_index() / kBoxes * kTokensInCopy;
  const int box = lane_index() % kBoxes;
#pragma unroll 1
  for (int round = 0; round < rounds_of(op); ++round) {
    const auto [tile, filled] = shared.inputs.reserve(passed.inputs++);
    if (lane_index() < copies)
      copy_boxes(tile.boxes[box][token], permuted, run.first + token, round * kBoxes + box, filled);
    __syncwarp();
    if (lane_index() == 0) filled.arrive_expecting(copies * kTokensInCopy * kBoxBytes);
  }
}

// A lane's two rows of a tile, from which it takes one MXFP4 block in each round.
class MyRows {
 public:
  __device__ MyRows(const Operands& op, int expert, int first_output)
      : op_(op), expert_(expert), output_(first_output + in_tile(0)) {
    for (int i = 0; i < 2; ++i) {
      exponents_[i] = op.exponents[in_weights(i)];
      asm("" : "+l"(exponents_[i]));  // Or the address is worked out again in every round.
    }
    read_exponents(0);
  }

  __device__ int output() const { return output_; }
  __device__ Bf16 bias(int i) const { return op_.bias != nullptr ? op_.bias[in_weights(i)] : Bf16{}; }

  __device__ uint4 codes(const Codes& stage, int i, unsigned round) const {
    return stage.chunk(in_tile(i), 8 * block_in(round % kStageRounds));
  }

  // Of each round in turn. They are read a round ahead.
  __device__ std::array<BlockScale, 2> take_scales(int round) {
    const std::array scales = {BlockScale(next_[0]), BlockScale(next_[1])};
    read_exponents(round + 1);
    return scales;
  }

 private:
  __device__ static unsigned block_in(int round) { return round * kRoundBlocks + threadIdx.x % kRoundBlocks; }

  __device__ int in_tile(int i) const {
    const int pair = threadIdx.x / kRoundBlocks;
    return op_.gated ? i * kRows / 2 + pair : 2 * pair + i;
  }

  __device__ int in_weights(int i) const {
    return op_.weight_row(expert_, op_.gated ? output_ : output_ + i, i);
  }

  __device__ void read_exponents(int round) {
    const unsigned block = min(block_in(round), static_cast<unsigned>(op_.exponents.cols - 1));
    for (int i = 0; i < 2; ++i) next_[i] = __ldg(exponents_[i] + block);
  }

  const Operands& op_;
  int expert_;
  int output_;
  const uint8_t* exponents_[2];
  uint32_t next_[2];
};

// The rounds from `first` up to `end`, where a stage or the row ends.
template <class Sums>
__device__ __forceinline__ Sums sum_rounds(Layout& shared, Passed& passed, MyRows& rows, int first, int end) {
  Sums sums{};
  begin_products(sums);
#pragma unroll 1
  for (unsigned round = first; round < end; ++round, ++passed.inputs) {
    const auto scales = rows.take_scales(round);
    const Codes& stage = shared.codes.receive(passed.codes);
    const uint4 blocks[] = {rows.codes(stage, 0, round), rows.codes(stage, 1, round)};
    const Inputs& inputs = shared.inputs.receive(passed.inputs);
#pragma unroll
    for (int word = 0; word < kWordsInBlock; ++word) {
      await_products<1>();
      if (word == 1 && round > first) shared.inputs.release(passed.inputs - 1);
      Fragments<16, kRoundInputs / kWordsInBlock> weights;
      for (int i = 0; i < 2; ++i) widen_word<false>(weights.words[0], i, blocks[i], word, scales[i]);
      begin_products(weights);
      start_held_dot_rows(sums, weights, inputs, word * kRoundInputs / kWordsInBlock);
      commit_products();
    }
    if ((round + 1) % kStageRounds == 0 || round + 1 == end) shared.codes.release(passed.codes++);
  }
  await_products<0>(sums);
  if (first < end) shared.inputs.release(passed.inputs - 1);
  return sums;
}

// Two tokens at a time, since rounding a pair is much the quicker. A lane's pairs are eight tokens apart.
template <bool kGated, class Sums>
__device__ __forceinline__ void store_results(const Operands& op, const RowRun& run, int output,
                                              const Sums& low, const Sums& high, const Bf16 (&biases)[2]) {
  Bf16* target = op.out[run.first + Sums::col(0)] + output;
  const int tokens = output < op.out.cols ? run.count - Sums::col(0) : 0;
  const int width = op.out.cols;
#pragma unroll
  for (int j = 0; j < Sums::kMyCols; j += 2) {
    const auto results = [&](int i) {
      return joined<2>({low.values[i][j], low.values[i][j + 1]}, {high.values[i][j], high.values[i][j + 1]},
                       biases[i]);
    };
    const Floats<2> first = kGated ? Gated<2>(results(0), results(1), op.glu).value() : results(0);
#pragma unroll
    for (int token = 4 * j; token < 4 * j + 2; ++token) {
      if (token >= tokens) continue;
      kGated ? store(target + token * width, Floats<1>{first[token % 2]})
             : store(target + token * width, Floats<2>{first[token % 2], results(1)[token % 2]});
    }
  }
}

template <int kTokens>
__device__ __forceinline__ void multiply_tile(Layout& shared, Passed& passed, const Operands& op,
                                              const RowRun& run, int first_output) {
  using Sums = WarpTile<16, kTokens>;
  MyRows rows(op, run.expert, first_output);
  const int middle = min(stages_in_half(op.exponents.cols) * kStageRounds, rounds_of(op));
  const Sums low = sum_rounds<Sums>(shared, passed, rows, 0, middle);
  const Bf16 biases[] = {rows.bias(0), rows.bias(1)};
  const Sums high = sum_rounds<Sums>(shared, passed, rows, middle, rounds_of(op));
  op.gated ? store_results<true>(op, run, rows.output(), low, high, biases)
           : store_results<false>(op, run, rows.output(), low, high, biases);
}

__global__ void __launch_bounds__(kConsumerThreads + kWarpgroup, 1)
    product(const __grid_constant__ Operands op, const __grid_constant__ TensorMap codes,
            const __grid_constant__ TensorMap permuted, const __grid_constant__ RowRuns runs) {
  auto& shared = aligned_shared_memory<Layout>();
  if (threadIdx.x == 0) {
    shared.codes.init(kConsumerThreads);
    shared.inputs.init(kConsumerThreads);
  }
  __syncthreads();
  begin_kernel();

  Passed passed;
  if (warpgroup_index() == kConsumers) {
    yield_registers<40>();
    const int producer = wave_index() - kConsumerThreads / kWave;
    if (producer > 1) return;
    for_my_tiles(op, runs, [&](const RowRun& run, int first_output) {
      producer == 0 ? stream_codes(shared, passed, op, codes, run.expert, first_output)
                    : stream_inputs(shared, passed, op, permuted, run);
    });
  } else {
    claim_registers<232>();
    for_my_tiles(op, runs, [&](const RowRun& run, int first_output) {
      if (run.count <= kMostTokens / 4) return multiply_tile<32>(shared, passed, op, run, first_output);
      if (run.count <= kMostTokens / 2) return multiply_tile<64>(shared, passed, op, run, first_output);
      multiply_tile<kMostTokens>(shared, passed, op, run, first_output);
    });
  }
}

}  // namespace

Kernel prepare_many_tokens(const Device& device, const Linear& op) {
  Steps steps;
  const Tensor permuted = steps.scratch(DType::bf16, op.x.rows, round_up(op.x.cols, kRoundInputs));
  steps.add(bind_kernel("permute_inputs", device, permute_inputs,
                        {blocks(op.x.rows), threads_for(permuted.cols / 8)}, op.x, permuted));
  const Grid grid{blocks(device.multiprocessors), kConsumerThreads + kWarpgroup,
                  sizeof(Layout) + kBoxAlignment};
  steps.add(bind_kernel("mxfp4_large", device, product, grid, op, BoxesOf{op.weight, kRows / 2},
                        BoxesOf{permuted, kTokensInCopy}, RowRunsOf{op.offsets, op.x.rows, kMostTokens}));
  return steps.kernel();
}

}  // namespace tonic::gpu::mxfp4
