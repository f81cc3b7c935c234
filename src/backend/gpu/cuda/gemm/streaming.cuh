#pragma once

// The GEMM that streams weights of any encoding past a few tokens, on mma.sync. Each output of a bf16 weight
// walks the inner dimension in order, in one accumulator. A weight that is widened has the order of
// widening.cuh.
//
// A block takes some slabs of one expert's weights (see slab_epilogue.cuh) for a run of its tokens, and all
// of its threads stream both through shared memory with cp.async. The weights are operand A. A single token
// that has a norm before it is held whole instead: every block normalises it for itself while its first
// weights arrive, which is quicker than waiting for a kernel to do that once.
//
// Blocks stay where there was room when they were admitted, and the fullest SM sets the time. So the router
// admits this kernel, and this kernel the next, only once those before are leaving.

#include "backend/gpu/cuda/gemm/input_row.cuh"
#include "backend/gpu/cuda/gemm/slab_epilogue.cuh"
#include "backend/gpu/cuda/gemm/widening.cuh"
#include "backend/gpu/cuda/ptx/mma.cuh"

namespace tonic::gpu::streaming {

using namespace widening;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;
constexpr int kSlabRows = 2 * kSlabPairs;

// A block's work, and how its warps share it. Any that are left over only copy.
struct Tiling {
  int tokens;
  int slabs;
  int rounds;  // In a stage. Each is 64 bytes of every row.
  int stages;
  int splits = 1;        // With two, each half of K has its own warps and stages.
  int token_groups = 1;  // Each with its own warps.
  int warp_slabs = 1;
  bool holds = false;
};

template <class Loader>
constexpr bool kWidens = std::is_base_of_v<WideningLoader, Loader>;

// Activations lie in units of 16 bytes. Those that meet the same octet of a round's chunks are neighbours.
template <class Loader>
__device__ __forceinline__ int place_of(unsigned unit) {
  const unsigned chunk = unit / kOctets<Loader>;
  return (chunk / kRoundChunks * kOctets<Loader> + unit % kOctets<Loader>)*kRoundChunks +
         chunk % kRoundChunks;
}

// Both operands are placed so that a load's lanes read different banks. That is eight rows of one chunk for
// ldmatrix, and two rows of a round for a widening loader.
template <class Loader, Tiling kTiling>
struct Stage {
  static constexpr int kChunks = kTiling.rounds * kRoundChunks;
  static constexpr int kUnits = kChunks * kOctets<Loader>;

  SharedTile<Bf16, kTiling.slabs * kSlabRows, 8 * kChunks> codes;
  uint4 inputs[kTiling.tokens][kTiling.holds ? 8 : kUnits + (kWidens<Loader> ? kRoundChunks : 1)];

  __device__ uint4& chunk_of(unsigned row, unsigned chunk) {
    return kWidens<Loader> ? codes.chunks[row][chunk ^ row % 2 * kRoundChunks % kChunks]
                           : codes.at(row, 8 * chunk);
  }
};

// A byte of scale for each chunk is too little to copy by stages, so a warp keeps those of its whole rows.
// Those of eight rows are consecutive, and are kept with what comes before them in their first 16 bytes. This
// is how many times 16 bytes that takes.
__host__ __device__ inline int kept_scale_units(int chunks) {
  return ceil_div(8 * chunks + 4 * kStageChunks, 16) + 1;
}

// By a warp, for eight rows from `row` on. Gives the place of the scales of this lane's.
__device__ __forceinline__ const uint8_t* start_copy_of_scales(uint4* kept, Matrix<uint8_t> scales, int row) {
  const int chunks = scales.cols;
  const int64_t first = int64_t{row} * chunks;
#pragma unroll 1
  for (int unit = lane_index(); unit < kept_scale_units(chunks); unit += kWave) {
    const int64_t offset = (first / 16 + unit) * 16;
    start_partial_copy(kept + unit, scales.data + offset,
                       std::clamp<int64_t>(scales.rows * chunks - offset, 0, 16));
  }
  return reinterpret_cast<const uint8_t*>(kept) + first % 16 + lane_index() / kRoundChunks * chunks;
}

// A warp's multiplications of bf16 weights. In both classes, inputs(token, place) gives a unit of the stage.
// The columns of tokens that do not exist hold anything, and are dropped.
template <Tiling kTiling>
struct DirectProducts {
  static int shared_bytes(int /*chunks*/) { return 0; }

  __device__ DirectProducts(const auto& /*weights*/, uint4* /*shared*/, auto /*first_row_of*/) {}

  template <class Sums, class Stage, class Inputs>
  __device__ __forceinline__ void add(Sums& sums, Stage& stage, int first_row, int /*first_chunk*/,
                                      Inputs inputs) const {
    const auto rows = stage.codes.from(first_row);
#pragma unroll
    for (int round = 0; round < kTiling.rounds; ++round) {
      uint32_t left[2][4];
      for (int step = 0; step < 2; ++step) load_left<false>(left[step], rows, 0, 2 * round + step);
#pragma unroll
      for (int n = 0; n < Sums::kMyCols / 2; ++n) {
        uint32_t right[4];
        load_fragments(right, shared_address(&inputs(8 * n + lane_index() % 8,
                                                     round * kRoundChunks + lane_index() / 8)));
        add_half_block(sums, 0, n, left[0], {right[0], right[1]});
        add_half_block(sums, 0, n, left[1], {right[2], right[3]});
      }
    }
  }
};

template <class Loader, Tiling kTiling>
class WidenedProducts {
 public:
  static int shared_bytes(int chunks) {
    return kKeepsScales ? kWarps * kMyRows * kept_scale_units(chunks) * sizeof(uint4) : 0;
  }

  // The warp's rows are runs of eight, from first_row_of(i) on.
  __device__ WidenedProducts(const Weights<Loader>& weights, uint4* shared, auto first_row_of)
      : weights_(weights) {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      if constexpr (kKeepsScales) {
        uint4* kept = shared + (wave_index() * kMyRows + i) * kept_scale_units(weights.chunks());
        scales_[i] = start_copy_of_scales(kept, weights.scales, first_row_of(i));
      } else if constexpr (!Loader::kHasRowScales) {
        scales_[i] = weights.scales[min(first_row_of(i) + lane_index() / 4L, weights.scales.rows - 1)];
        const int line = lane_index() % 4 * (128 / sizeof *scales_[i]);
        if (line < weights.scales.cols) prefetch_line(scales_[i] + line);
      }
    }
  }

  template <class Sums, class Stage, class Inputs>
  __device__ __forceinline__ void add(Sums& sums, Stage& stage, int first_row, int first_chunk,
                                      Inputs inputs) const {
    const auto my_chunk = [](int round) { return round * kRoundChunks + lane_index() % kRoundChunks; };
    uint4 codes[kTiling.rounds][kMyRows];
    decltype(+*scales_[0]) scales[kTiling.rounds][kMyRows];  // Promoted, since a register holds no less.
    bool are_usual = true;
#pragma unroll
    for (int round = 0; round < kTiling.rounds; ++round) {
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) {
        codes[round][i] = stage.chunk_of(first_row + Sums::row(i), my_chunk(round));
        const int chunk = first_chunk + my_chunk(round);
        scales[round][i] = kKeepsScales ? scales_[i][chunk] : weights_.scale_of(scales_[i], chunk);
        are_usual &= Loader::is_usual(scales[round][i]);
      }
    }
    const auto add_rounds = [&]<bool kIsUsual>(std::bool_constant<kIsUsual>) {
#pragma unroll
      for (int round = 0; round < kTiling.rounds; ++round) {
        add_chunks<kIsUsual>(sums, codes[round], scales[round], [&](int token, int octet) {
          return inputs(token, my_chunk(round * kOctets<Loader> + octet));
        });
      }
    };
    // Widening is most of the work.
    if (!Loader::kScalesEachChunk || __all_sync(~0U, are_usual)) return add_rounds(std::true_type{});
    add_rounds(std::false_type{});
  }

 private:
  static constexpr int kMyRows = 2 * kTiling.warp_slabs;
  static constexpr bool kKeepsScales = Loader::kScalesEachChunk && kTiling.warp_slabs == 1;

  // Adds one chunk from each lane.
  template <bool kIsUsual, class Sums, class Scale, class Inputs>
  __device__ __forceinline__ static void add_chunks(Sums& sums, const uint4 (&codes)[kMyRows],
                                                    const Scale (&scales)[kMyRows], Inputs inputs) {
#pragma unroll
    for (int octet = 0; octet < kOctets<Loader>; ++octet) {
      uint32_t left[kTiling.warp_slabs][2][4];
#pragma unroll
      for (int i = 0; i < kMyRows; ++i)
        widen_octet<kIsUsual>(left[i / 2], i % 2, codes[i], octet, Loader(scales[i]));
#pragma unroll
      for (int n = 0; n < Sums::kMyCols / 2; ++n) {
        const uint4 right = inputs(Sums::row(n), octet);
#pragma unroll
        for (int m = 0; m < kTiling.warp_slabs; ++m) {
          add_half_block(sums, m, n, left[m][0], {right.x, right.y});
          add_half_block(sums, m, n, left[m][1], {right.z, right.w});
        }
      }
    }
  }

  const Weights<Loader>& weights_;
  const typename Loader::Scale* scales_[kMyRows] = {};
};

template <class Loader, Tiling kTiling>
using Products =
    std::conditional_t<kWidens<Loader>, WidenedProducts<Loader, kTiling>, DirectProducts<kTiling>>;

// The chunks of a row that each step takes. A half's last stage may reach past its end.
template <class Loader, Tiling kTiling>
struct Walk {
  static constexpr int kHalves = kWidens<Loader> ? 2 : 1;
  static constexpr int kChunks = Stage<Loader, kTiling>::kChunks;

  int chunks;
  int half_chunks;
  int half_steps;

  __host__ __device__ explicit Walk(int chunks)
      : chunks(chunks),
        half_chunks(kHalves == 2 ? stages_in_half(chunks) * kStageChunks : chunks),
        half_steps(ceil_div(half_chunks, kChunks)) {}

  __device__ int steps() const { return half_steps * kHalves / kTiling.splits; }
  __device__ bool is_second(int split, int step) const {
    return kHalves == 2 && (kTiling.splits == 2 ? split == 1 : step >= half_steps);
  }
  __device__ int first_chunk(int split, int step) const {
    return step * kChunks +
           (!is_second(split, step) ? 0 : half_chunks - (kTiling.splits == 2 ? 0 : half_steps * kChunks));
  }
  __device__ int end_chunk(int split, int step) const {
    return is_second(split, step) ? chunks : min(half_chunks, chunks);
  }

  // Of a held token, as far as any step reads.
  __host__ __device__ int held_units() const {
    return ((kHalves - 1) * half_chunks + half_steps * kChunks) * kOctets<Loader>;
  }
};

template <class Loader>
using WeightsOf = std::conditional_t<kWidens<Loader>, Weights<Loader>, EncodedMatrix<uint4, float>>;

// nvcc cannot launch a kernel that has a struct among its template arguments, so the Tiling comes as fields.
template <class Loader, auto... kFields>
__global__ void __launch_bounds__(kThreads, 1)
    streaming_gemm(const __grid_constant__ WeightsOf<Loader> weights,
                   const __grid_constant__ InputRows inputs, const __grid_constant__ SlabOutputs outputs,
                   RowRuns runs) {
  static constexpr Tiling kTiling{kFields...};
  using Stage = Stage<Loader, kTiling>;
  constexpr int kSplitThreads = kThreads / kTiling.splits;
  constexpr int kWarpTokens = std::max(kTiling.tokens / kTiling.token_groups, 8);
  constexpr int kSlabWarps = kTiling.slabs / kTiling.warp_slabs;
  using Sums = WarpTile<kSlabRows * kTiling.warp_slabs, kWarpTokens>;
  using Epilogue =
      SlabEpilogue<Loader, kWarpTokens, kTiling.tokens == 1 ? 1 : Sums::kMyCols, kTiling.warp_slabs == 1>;

  auto& all_stages = shared_memory<Stage[kTiling.splits][kTiling.stages]>();
  const Walk<Loader, kTiling> walk(weights.codes.cols);
  uint4* held = reinterpret_cast<uint4*>(&all_stages + 1);
  InputRow<kNormRuns> token(inputs);
  wait_for_earlier_kernels();
  if constexpr (kTiling.holds) token.fetch(0);
  const RowRun run = runs[blockIdx.x % runs.slots()];
  if (run.count == 0) return;

  const int first_slab = blockIdx.x / runs.slots() * kTiling.slabs;
  const auto weight_row = [&](unsigned row) {
    const int output =
        outputs.first_of(first_slab + row / kSlabRows) + row / 8 % 2 * outputs.distance + row % 8;
    return outputs.weight_row(run.expert, output);
  };
  const int split = threadIdx.x / kSplitThreads;
  const int member = threadIdx.x % kSplitThreads;
  auto& stages = all_stages[split];

  constexpr int kRowsAtOnce = kSplitThreads / Stage::kChunks;
  const int copied_chunk = member % Stage::kChunks;
  const uint4* copied_rows[kTiling.slabs * kSlabRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < std::size(copied_rows); ++i)
    copied_rows[i] = weights.codes[weight_row(i * kRowsAtOnce + member / Stage::kChunks)] + copied_chunk;
  const auto load = [&](int step, int stage) {
    const int first = walk.first_chunk(split, step);
    const int count = walk.end_chunk(split, step) - first;
#pragma unroll
    for (int i = 0; i < std::size(copied_rows); ++i) {
      start_small_copy(&stages[stage].chunk_of(i * kRowsAtOnce + member / Stage::kChunks, copied_chunk),
                       copied_rows[i] + first, copied_chunk < count);
    }
    if constexpr (!kTiling.holds) {
      static_assert(kSplitThreads % Stage::kUnits == 0);
      const int unit = member % Stage::kUnits;
      const Bf16* source = inputs.x[run.first] + first * Loader::kChunkValues + 8 * unit;
#pragma unroll 2
      for (int row = member / Stage::kUnits; row < run.count; row += kSplitThreads / Stage::kUnits) {
        start_small_copy(&stages[stage].inputs[row][place_of<Loader>(unit)], source + row * inputs.x.cols,
                         unit < count * kOctets<Loader>);
      }
    }
  };

  // Inputs past the end of the row meet weights of zero, and must not be NaN.
  const auto hold_token = [&] {
    if constexpr (kTiling.holds) {
      token.normalise(0, reinterpret_cast<Bf16*>(held), /*stores=*/blockIdx.x == 0);
      __syncthreads();
      token.for_each(
          [&](int column, auto unit) { held[place_of<Loader>(column / 8)] = std::bit_cast<uint4>(unit); });
      for (int unit = inputs.x.cols / 8 + threadIdx.x; unit < walk.held_units(); unit += kThreads)
        held[place_of<Loader>(unit)] = {};
    }
  };

  const int warp = member / kWave;
  const int my_slab = warp % kSlabWarps * kTiling.warp_slabs;
  const int my_token = warp / kSlabWarps * kWarpTokens;
  const RowRun mine{run.expert, run.first + my_token, run.count - my_token};
  const bool multiplies = mine.count > 0;
  const auto has_slab = [&](int m) { return (first_slab + my_slab + m) * kSlabRows < outputs.width; };
  const Products<Loader, kTiling> products(weights, held,
                                           [&](int i) { return weight_row(my_slab * kSlabRows + 8 * i); });
  Epilogue epilogues[kTiling.warp_slabs];
  const auto meanwhile = [&] {
#pragma unroll
    for (int m = 0; m < kTiling.warp_slabs; ++m) {
      if (multiplies && split == 0 && has_slab(m))
        epilogues[m].prepare(outputs, first_slab + my_slab + m, mine);
    }
    hold_token();
  };

  Sums sums{};
  Sums other_half{};
  const auto consume = [&](int step, int stage) {
    if (step + 2 >= walk.steps()) admit_next_kernel();
    if (!multiplies) return;
    if (kWidens<Loader> && kTiling.splits == 1 && step == walk.half_steps)
      other_half = std::exchange(sums, {});
    const int first = walk.first_chunk(split, step);
    products.add(sums, stages[stage], my_slab * kSlabRows, first, [&](unsigned row, int place) -> uint4& {
      return kTiling.holds ? held[first * kOctets<Loader> + place]
                           : stages[stage].inputs[(my_token + row) % kTiling.tokens][place];
    });
  };
  pipeline<kTiling.stages>(0, walk.steps(), load, consume, meanwhile);
  if constexpr (kTiling.splits == 2) {
    Sums* handed = reinterpret_cast<Sums*>(&all_stages) + member;
    __syncthreads();
    if (split == 1) *handed = sums;
    __syncthreads();
    other_half = *handed;
  }
  if (!multiplies || split == 1) return;

#pragma unroll
  for (int m = 0; m < kTiling.warp_slabs; ++m) {
    typename Epilogue::Sums slab;
    slab.for_each([&](float& sum, int i, int j) {
      sum = sums.values[2 * m + i][j];
      if (kWidens<Loader>) sum += other_half.values[2 * m + i][j];
    });
    if (has_slab(m)) epilogues[m].finish(outputs, mine, slab);
  }
}

template <class Loader, Tiling kTiling>
int shared_bytes(const Linear& op) {
  const Walk<Loader, kTiling> walk(op.weight.row_bytes() / sizeof(uint4));
  static_assert(!kTiling.holds || !std::is_same_v<Loader, Mxfp4Loader>,
                "its scales lie where the token would");
  return sizeof(Stage<Loader, kTiling>[kTiling.splits][kTiling.stages]) +
         (kTiling.holds ? walk.held_units() * sizeof(uint4)
                        : Products<Loader, kTiling>::shared_bytes(walk.chunks));
}

template <class Loader, Tiling kTiling>
Kernel bind_gemm(const Device& device, const FusedLinear& fused) {
  const Linear& op = fused.linear;
  const RowRunsOf runs{op.offsets, op.x.rows, kTiling.tokens};
  const Grid grid{blocks(runs.slots() * ceil_div(op.out.cols, kTiling.slabs * kSlabRows)), kThreads,
                  shared_bytes<Loader, kTiling>(op)};
  const auto kernel = streaming_gemm<Loader, kTiling.tokens, kTiling.slabs, kTiling.rounds, kTiling.stages,
                                     kTiling.splits, kTiling.token_groups, kTiling.warp_slabs, kTiling.holds>;
  leave_shared_for_others(kernel);
  const std::string tokens = kTiling.holds ? "held" : std::to_string(kTiling.tokens);
  return bind_kernel("streaming_" + tokens + "x" + std::to_string(kTiling.slabs * kSlabRows), device, kernel,
                     grid, op.weight, fused, fused, runs);
}

}  // namespace tonic::gpu::streaming
