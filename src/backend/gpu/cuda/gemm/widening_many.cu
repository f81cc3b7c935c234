// The widening GEMM for many tokens, on wgmma, in the order of widening.cuh.
//
// A first kernel permutes each token's inputs into that order. Persistent blocks then take tiles of 128 rows
// of one expert's weights, by up to 128 of its tokens. One warp streams the codes and another the tokens.
// Each of two warpgroups takes 64 rows, and widens the weights of two steps while those before are
// multiplied.
//
// A lane's two rows are a gate and its up, or else two neighbouring outputs.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/widening.cuh"
#include "backend/gpu/cuda/ptx/wgmma.cuh"
#include "backend/gpu/steps.h"
#include "backend/gpu/swiglu.cuh"

namespace tonic::gpu::widening {
namespace {

constexpr int kConsumers = 2;  // Warpgroups.
constexpr int kConsumerThreads = kConsumers * kWarpgroup;
constexpr int kRows = kConsumers * kGroupRows;
constexpr int kMostTokens = 128;
constexpr int kTokensInCopy = 32;

template <class Loader>
constexpr int kRoundInputs = kRoundChunks * Loader::kChunkValues;

// What a row's sums need before any SwiGLU.
struct RowFinish {
  Bf16 bias;
  float scale;
};

template <class Loader>
struct Operands : Weights<Loader> {
  Matrix<Bf16> out;
  const Bf16* bias;
  GluShape glu;
  bool gated;

  explicit Operands(const FusedLinear& op)
      : Weights<Loader>(op.linear.weight),
        out(op.result()),
        bias(op.linear.bias.data<Bf16>()),
        glu(op.glu.shape),
        gated(op.glu.out) {}

  // The row of the weights for an output, or for its gate or up. Outputs past the last repeat it.
  __device__ int weight_row(int expert, int output, bool is_up) const {
    const int width = out.cols;
    return (gated ? 2 * expert + is_up : expert) * width + min(output, width - 1);
  }

  __device__ RowFinish finish_of(int row) const {
    return {bias != nullptr ? bias[row] : Bf16(-0.0F), Loader::kHasRowScales ? this->scales.data[row] : 1.0F};
  }
};

template <class Loader, int N>
__device__ __forceinline__ Floats<N> joined(const Floats<N>& half, const Floats<N>& other_half,
                                            const RowFinish& row) {
  const Floats<N> sum = Loader::kHasRowScales ? (half + other_half) * row.scale : half + other_half;
  return rounded<Bf16>(sum + static_cast<float>(row.bias));
}

// A block takes a token. Each 16 bytes of a round become the same pair of inputs from each of its chunks.
template <class Loader>
__global__ void __launch_bounds__(kMaxThreads) permute_inputs(Matrix<Bf16> x, Matrix<Bf16> permuted) {
  begin_kernel();
  for_my_columns<8>(permuted.cols, [&](unsigned column) {
    const auto pair_in = [&](int chunk) {
      const int input = column / kRoundInputs<Loader> * kRoundInputs<Loader> + chunk * Loader::kChunkValues +
                        column % kRoundInputs<Loader> / 4;
      return input < x.cols ? *reinterpret_cast<const uint32_t*>(x[blockIdx.x] + input) : 0;
    };
    *reinterpret_cast<uint4*>(permuted[blockIdx.x] + column) = {pair_in(0), pair_in(1), pair_in(2),
                                                                pair_in(3)};
  });
}

using Codes = BoxTile<kRows, kBoxBytes / 2>;  // A stage, counted as if it were of 16-bit elements.
template <class Loader>
using Inputs = BoxTile<kMostTokens, kRoundInputs<Loader>>;

template <class Loader>
struct Layout {
  RingBuffer<Codes, 5> codes;
  RingBuffer<Inputs<Loader>, 4> inputs;
};

// How many items of each ring a thread has seen.
struct Passed {
  unsigned codes = 0;
  unsigned inputs = 0;
};

template <class Loader>
__device__ __forceinline__ int rounds_of(const Operands<Loader>& op) {
  return ceil_div(op.chunks(), kRoundChunks);
}

// By a whole warp: calls visit(run, first output) for each of this block's tiles.
template <class Loader, class Visit>
__device__ __forceinline__ void for_my_tiles(const Operands<Loader>& op, const RowRuns& runs, Visit visit) {
  const int outputs = op.gated ? kRows / 2 : kRows;
  const int across = ceil_div(op.out.cols, outputs);
  const int count = shuffle(runs.used_slots(), 0) * across;  // So that the compiler knows the lanes to agree.
#pragma unroll 1
  for (int index = blockIdx.x; index < count; index += gridDim.x)
    visit(runs[index / across], index % across * outputs);
}

// Two lanes bring half of the rows each: with SwiGLU, the gates and the ups. Scales are too few to copy,
// and are only brought as far as the L2 cache.
template <class Loader>
__device__ __forceinline__ void stream_codes(Layout<Loader>& shared, Passed& passed,
                                             const Operands<Loader>& op, const TensorMap& codes, int expert,
                                             int first_output) {
  const int half = lane_index();
  const int row = op.weight_row(expert, first_output, false) + half * (op.gated ? op.out.cols : kRows / 2);
  const auto scales_from = [&](int64_t row) { return min(row, op.scales.rows) * op.scales.cols / 16 * 16; };
  if (const int count = scales_from(row + kRows / 2) - scales_from(row);
      !Loader::kHasRowScales && half < 2 && count > 0)
    prefetch(op.scales.data + scales_from(row), count * sizeof *op.scales.data);
#pragma unroll 1
  for (int stage = 0; stage * kStageRounds < rounds_of(op); ++stage) {
    const auto [tile, filled] = shared.codes.reserve(passed.codes++);
    if (half < 2) copy_boxes(tile.boxes[0][half * kRows / 2], codes, row, stage, filled);
    __syncwarp();
    if (half == 0) filled.arrive_expecting(sizeof tile);
  }
}

// A lane for each copy. Tokens that do not exist are whatever lies there, and their sums are dropped.
template <class Loader>
__device__ __forceinline__ void stream_inputs(Layout<Loader>& shared, Passed& passed,
                                              const Operands<Loader>& op, const TensorMap& permuted,
                                              const RowRun& run) {
  constexpr int kBoxes = Inputs<Loader>::kBoxes;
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

// A lane's two rows of a tile, from which it takes one chunk in each round.
template <class Loader>
class MyRows {
 public:
  __device__ MyRows(const Operands<Loader>& op, int expert, int first_output)
      : op_(op), expert_(expert), output_(first_output + in_tile(0)) {
    for (int i = 0; i < 2; ++i) {
      scales_[i] = op.scales[in_weights(i)];
      asm("" : "+l"(scales_[i]));  // Or the address is worked out again in every round.
    }
    read_scales(0);
  }

  __device__ int output() const { return output_; }
  __device__ RowFinish finish(int i) const { return op_.finish_of(in_weights(i)); }

  __device__ uint4 codes(const Codes& stage, int i, unsigned round) const {
    return stage.chunk(in_tile(i), 8 * chunk_in(round % kStageRounds));
  }

  // Of each round in turn. They are read a round ahead.
  __device__ std::array<Loader, 2> take_loaders(int round) {
    const std::array loaders = {Loader(next_[0]), Loader(next_[1])};
    read_scales(round + 1);
    return loaders;
  }

 private:
  __device__ static unsigned chunk_in(int round) { return round * kRoundChunks + threadIdx.x % kRoundChunks; }

  __device__ int in_tile(int i) const {
    const int pair = threadIdx.x / kRoundChunks;
    return op_.gated ? i * kRows / 2 + pair : 2 * pair + i;
  }

  __device__ int in_weights(int i) const {
    return op_.weight_row(expert_, op_.gated ? output_ : output_ + i, i);
  }

  __device__ void read_scales(int round) {
    for (int i = 0; i < 2; ++i) next_[i] = op_.scale_of(scales_[i], chunk_in(round));
  }

  const Operands<Loader>& op_;
  int expert_;
  int output_;
  const typename Loader::Scale* scales_[2];
  decltype(+*scales_[0]) next_[2];
};

// The rounds from `first` up to `end`, where a stage or the row ends.
template <class Sums, class Loader>
__device__ __forceinline__ Sums sum_rounds(Layout<Loader>& shared, Passed& passed, MyRows<Loader>& rows,
                                           int first, int end) {
  Sums sums{};
  begin_wgmma(sums);
#pragma unroll 1
  for (unsigned round = first; round < end; ++round, ++passed.inputs) {
    const auto loaders = rows.take_loaders(round);
    const Codes& stage = shared.codes.receive(passed.codes);
    const uint4 chunks[] = {rows.codes(stage, 0, round), rows.codes(stage, 1, round)};
    const Inputs<Loader>& inputs = shared.inputs.receive(passed.inputs);
#pragma unroll
    for (int octet = 0; octet < kOctets<Loader>; ++octet) {
      await_wgmma<1>();
      if (octet == 1 && round > first) shared.inputs.release(passed.inputs - 1);
      Fragments<16, kRoundInputs<Loader> / kOctets<Loader>> weights;
      for (int i = 0; i < 2; ++i) widen_octet<false>(weights.words[0], i, chunks[i], octet, loaders[i]);
      begin_wgmma(weights);
      start_held_dot_rows(sums, weights, inputs, octet * kRoundInputs<Loader> / kOctets<Loader>);
      commit_wgmma();
    }
    if ((round + 1) % kStageRounds == 0 || round + 1 == end) shared.codes.release(passed.codes++);
  }
  await_wgmma<0>(sums);
  if (first < end) shared.inputs.release(passed.inputs - 1);
  return sums;
}

// Two tokens at a time, since rounding a pair is much the quicker. A lane's pairs are eight tokens apart.
template <bool kGated, class Loader, class Sums>
__device__ __forceinline__ void store_results(const Operands<Loader>& op, const RowRun& run, int output,
                                              const Sums& low, const Sums& high,
                                              const RowFinish (&finishes)[2]) {
  Bf16* target = op.out[run.first + Sums::col(0)] + output;
  const int tokens = output < op.out.cols ? run.count - Sums::col(0) : 0;
  const int width = op.out.cols;
#pragma unroll
  for (int j = 0; j < Sums::kMyCols; j += 2) {
    const auto results = [&](int i) {
      return joined<Loader, 2>({low.values[i][j], low.values[i][j + 1]},
                               {high.values[i][j], high.values[i][j + 1]}, finishes[i]);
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

template <int kTokens, class Loader>
__device__ __forceinline__ void multiply_tile(Layout<Loader>& shared, Passed& passed,
                                              const Operands<Loader>& op, const RowRun& run,
                                              int first_output) {
  using Sums = WarpTile<16, kTokens>;
  MyRows<Loader> rows(op, run.expert, first_output);
  const int middle = min(stages_in_half(op.chunks()) * kStageRounds, rounds_of(op));
  const Sums low = sum_rounds<Sums>(shared, passed, rows, 0, middle);
  const RowFinish finishes[] = {rows.finish(0), rows.finish(1)};
  const Sums high = sum_rounds<Sums>(shared, passed, rows, middle, rounds_of(op));
  op.gated ? store_results<true>(op, run, rows.output(), low, high, finishes)
           : store_results<false>(op, run, rows.output(), low, high, finishes);
}

template <class Loader>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroup, 1)
    widening_gemm(const __grid_constant__ Operands<Loader> op, const __grid_constant__ TensorMap codes,
                  const __grid_constant__ TensorMap permuted, const __grid_constant__ RowRuns runs) {
  auto& shared = aligned_shared_memory<Layout<Loader>>();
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
}  // namespace tonic::gpu::widening

namespace tonic::gpu {

Kernel prepare_widening_gemm(const Device& device, const FusedLinear& fused) {
  using namespace widening;
  const Linear& op = fused.linear;
  return for_widening_loader(op.weight.encoding, [&]<class Loader>(std::type_identity<Loader>) {
    Steps steps;
    const Tensor permuted = steps.scratch(DType::bf16, op.x.rows, round_up(op.x.cols, kRoundInputs<Loader>));
    steps.add(bind_kernel("permute_inputs", device, permute_inputs<Loader>,
                          {blocks(op.x.rows), threads_for(permuted.cols / 8)}, op.x, permuted));
    const Grid grid{blocks(device.multiprocessors), kConsumerThreads + kWarpgroup,
                    sizeof(Layout<Loader>) + kBoxAlignment};
    steps.add(bind_kernel("widening_large", device, widening_gemm<Loader>, grid, fused,
                          BoxesOf{op.weight, kRows / 2}, BoxesOf{permuted, kTokensInCopy},
                          RowRunsOf{op.offsets, op.x.rows, kMostTokens}));
    return steps.kernel();
  });
}

}  // namespace tonic::gpu
