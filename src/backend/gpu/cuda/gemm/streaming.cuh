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

constexpr int kFewestWarps = 4;
constexpr int kSlabRows = 2 * kSlabPairs;

// A block's work, and how its warps share it. Any that are left over only copy.
struct Tiling {
  int tokens;
  int slabs;
  int rounds;  // In a stage. Each is 64 bytes of every row.
  int stages;
  int splits = 1;        // One, or the loader's parts, each with its own warps and stages.
  int token_groups = 1;  // Each with its own warps.
  int warp_slabs = 1;
  bool holds = false;

  constexpr int warps() const { return std::max(slabs / warp_slabs * splits * token_groups, kFewestWarps); }
};

template <class Loader>
constexpr bool kWidens = std::is_base_of_v<WideningLoader, Loader>;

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
  return ceil_div(8 * chunks + 4 * kBoxChunks, 16) + 1;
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

  __device__ DirectProducts(const auto& /*weights*/, uint4* /*shared*/, const auto& /*walk*/,
                            auto /*first_row_of*/) {}

  template <class Sums, class Stage, class Inputs>
  __device__ __forceinline__ void add(Sums& sums, Stage& stage, int first_row, const auto& /*walk*/,
                                      int /*step*/, Inputs inputs) const {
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
    return kKeepsScales ? kTiling.warps() * kMyRows * kept_scale_units(chunks) * sizeof(uint4) : 0;
  }

  // The warp's rows are runs of eight, from first_row_of(i) on.
  __device__ WidenedProducts(const Weights<Loader>& weights, uint4* shared, const auto& walk,
                             auto first_row_of)
      : weights_(weights) {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      if constexpr (kKeepsScales) {
        uint4* kept = shared + (wave_index() * kMyRows + i) * kept_scale_units(weights.chunks());
        scales_[i] = start_copy_of_scales(kept, weights.scales, first_row_of(i));
      } else if constexpr (!Loader::kHasRowScales) {
        scales_[i] = weights.scales[min(first_row_of(i) + lane_index() / 4L, weights.scales.rows - 1)];
      }
    }
    if constexpr (!kKeepsScales) {
      read_scales(walk.first_chunk(0));
      for (int step = 1; step < kStepsAhead; ++step) prefetch_scales(walk.first_chunk(step));
    }
  }

  template <class Sums, class Stage, class Inputs>
  __device__ __forceinline__ void add(Sums& sums, Stage& stage, int first_row, const auto& walk, int step,
                                      Inputs inputs) {
    uint4 codes[kTiling.rounds][kMyRows];
    HeldScale<Loader> scales[kTiling.rounds][kMyRows];
    bool are_usual = true;
#pragma unroll
    for (int round = 0; round < kTiling.rounds; ++round) {
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) {
        codes[round][i] = stage.chunk_of(first_row + Sums::row(i), my_chunk(round));
        if constexpr (kKeepsScales) scales[round][i] = scales_[i][walk.first_chunk(step) + my_chunk(round)];
        if constexpr (!kKeepsScales) scales[round][i] = next_[round][i];
        are_usual &= Loader::is_usual(scales[round][i]);
      }
    }
    if constexpr (!kKeepsScales) {
      read_scales(walk.first_chunk(step + 1));
      prefetch_scales(walk.first_chunk(step + kStepsAhead));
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

  static constexpr int kStepsAhead = 4;

  __device__ static int my_chunk(int round) { return round * kRoundChunks + lane_index() % kRoundChunks; }

  // Scales that are not kept are read a step ahead, and asked for earlier still.
  __device__ __forceinline__ void read_scales(int first_chunk) {
#pragma unroll
    for (int i = 0; i < kTiling.rounds * kMyRows; ++i)
      next_[i / kMyRows][i % kMyRows] =
          weights_.scale_of(scales_[i % kMyRows], first_chunk + my_chunk(i / kMyRows));
  }

  __device__ __forceinline__ void prefetch_scales(int first_chunk) const {
    if constexpr (!Loader::kHasRowScales) {
#pragma unroll
      for (const auto* row : scales_)
        prefetch_line(weights_.place_of_scale(row, first_chunk + lane_index() % 4 * kTiling.rounds));
    }
  }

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
  HeldScale<Loader> next_[kTiling.rounds][kMyRows];
};

template <class Loader, Tiling kTiling>
using Products =
    std::conditional_t<kWidens<Loader>, WidenedProducts<Loader, kTiling>, DirectProducts<kTiling>>;

// The chunks of a row that each of a split's steps takes. The last steps may reach past the row's end.
template <class Loader, Tiling kTiling>
struct Walk {
  static constexpr int kChunks = Stage<Loader, kTiling>::kChunks;
  static constexpr int kMyParts = Loader::kParts / kTiling.splits;
  static_assert(kTiling.splits == 1 || kMyParts == 1);
  static_assert(Loader::kParts == 1 || kChunks <= kBoxChunks);

  int chunks;
  int part_steps;
  int split;

  __host__ __device__ explicit Walk(int chunks, int split = 0)
      : chunks(chunks),
        part_steps(ceil_div(ceil_div(chunks, Loader::kParts * kBoxChunks) * kBoxChunks, kChunks)),
        split(split) {}

  __device__ int steps() const { return part_steps * kMyParts; }

  __device__ int parts_before(int step) const {
    int count = 0;
    for (int part = 1; part < kMyParts; ++part) count += step >= part * part_steps;
    return count;
  }

  __device__ bool begins_later_part(int step) const {
    return kMyParts > 1 && step > 0 && step == parts_before(step) * part_steps;
  }

  __device__ int first_chunk(int step) const {
    const unsigned in_part = (step - parts_before(step) * part_steps) * kChunks;
    return (in_part / kBoxChunks * Loader::kParts + split + parts_before(step)) * kBoxChunks +
           in_part % kBoxChunks;
  }

  // Of a held token, as far as any step reads.
  __host__ __device__ int held_units() const {
    return Loader::kParts * part_steps * kChunks * kOctets<Loader>;
  }
};

template <class Loader>
using WeightsOf = std::conditional_t<kWidens<Loader>, Weights<Loader>, EncodedMatrix<uint4, float>>;

// nvcc cannot launch a kernel that has a struct among its template arguments, so the Tiling comes as fields.
template <class Loader, auto... kFields>
__global__ void __launch_bounds__(Tiling{kFields...}.warps() * kWave, 1)
    streaming_gemm(const __grid_constant__ WeightsOf<Loader> weights,
                   const __grid_constant__ InputRows inputs, const __grid_constant__ SlabOutputs outputs,
                   RowRuns runs) {
  static constexpr Tiling kTiling{kFields...};
  using Stage = Stage<Loader, kTiling>;
  constexpr int kThreads = kTiling.warps() * kWave;
  constexpr int kSplitThreads = kThreads / kTiling.splits;
  constexpr int kWarpTokens = std::max(kTiling.tokens / kTiling.token_groups, 8);
  constexpr int kSlabWarps = kTiling.slabs / kTiling.warp_slabs;
  using Sums = WarpTile<kSlabRows * kTiling.warp_slabs, kWarpTokens>;
  using Epilogue =
      SlabEpilogue<Loader, kWarpTokens, kTiling.tokens == 1 ? 1 : Sums::kMyCols, kTiling.warp_slabs == 1>;

  auto& all_stages = shared_memory<Stage[kTiling.splits][kTiling.stages]>();
  const Walk<Loader, kTiling> walk(weights.codes.cols, threadIdx.x / kSplitThreads);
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
  const int split = walk.split;
  const int member = threadIdx.x % kSplitThreads;
  auto& stages = all_stages[split];

  constexpr int kRowsAtOnce = kSplitThreads / Stage::kChunks;
  const int copied_chunk = member % Stage::kChunks;
  const uint4* copied_rows[kTiling.slabs * kSlabRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < std::size(copied_rows); ++i)
    copied_rows[i] = weights.codes[weight_row(i * kRowsAtOnce + member / Stage::kChunks)] + copied_chunk;
  const auto load = [&](int step, int stage) {
    const int first = walk.first_chunk(step);
    const int count = walk.chunks - first;
#pragma unroll
    for (int i = 0; i < std::size(copied_rows); ++i) {
      start_small_copy(&stages[stage].chunk_of(i * kRowsAtOnce + member / Stage::kChunks, copied_chunk),
                       copied_rows[i] + first, copied_chunk < count);
    }
    if constexpr (!kTiling.holds) {
      static_assert(kSplitThreads % Stage::kUnits == 0, "a stage is too long for a split to copy");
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
  Products<Loader, kTiling> products(weights, held, walk,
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
  Sums total{};
  const auto consume = [&](int step, int stage) {
    if (step + 2 >= walk.steps()) admit_next_kernel();
    if (!multiplies) return;
    if (walk.begins_later_part(step)) add_part<Loader>(total, std::exchange(sums, {}));
    const int first = walk.first_chunk(step);
    products.add(sums, stages[stage], my_slab * kSlabRows, walk, step,
                 [&](unsigned row, int place) -> uint4& {
                   return kTiling.holds ? held[first * kOctets<Loader> + place]
                                        : stages[stage].inputs[(my_token + row) % kTiling.tokens][place];
                 });
  };
  pipeline<kTiling.stages>(0, walk.steps(), load, consume, meanwhile);
  add_part<Loader>(total, sums);
  if constexpr (kTiling.splits > 1) {
    Sums* handed = reinterpret_cast<Sums*>(&all_stages);
    __syncthreads();
    if (split > 0) handed[threadIdx.x] = sums;
    __syncthreads();
#pragma unroll
    for (int other = 1; other < kTiling.splits; ++other)
      add_part<Loader>(total, handed[other * kSplitThreads + member]);
  }
  if (!multiplies || split > 0) return;

#pragma unroll
  for (int m = 0; m < kTiling.warp_slabs; ++m) {
    typename Epilogue::Sums slab;
    slab.for_each([&](float& sum, int i, int j) { sum = total.values[2 * m + i][j]; });
    if (has_slab(m)) epilogues[m].finish(outputs, mine, slab);
  }
}

// Most experts' tokens fit in one run, though some experts have well over the mean.
inline int64_t tokens_in_run(const Linear& op) {
  return op.offsets ? ceil_div(2 * op.x.rows, op.experts()) : op.x.rows;
}

// Whether even blocks of four slabs give every SM several.
inline bool is_wide(const Device& device, const Linear& op) {
  return std::min(op.x.rows, op.experts()) * op.out.cols >= 2 * 4 * kSlabRows * device.multiprocessors;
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
  const Grid grid{blocks(runs.slots() * ceil_div(op.out.cols, kTiling.slabs * kSlabRows)),
                  kTiling.warps() * kWave, shared_bytes<Loader, kTiling>(op)};
  const auto kernel = streaming_gemm<Loader, kTiling.tokens, kTiling.slabs, kTiling.rounds, kTiling.stages,
                                     kTiling.splits, kTiling.token_groups, kTiling.warp_slabs, kTiling.holds>;
  leave_shared_for_others(kernel);
  const std::string tokens = kTiling.holds ? "held" : std::to_string(kTiling.tokens);
  return bind_kernel("streaming_" + tokens + "x" + std::to_string(kTiling.slabs * kSlabRows), device, kernel,
                     grid, op.weight, fused, fused, runs);
}

constexpr Tiling kManyTokens{
    .tokens = 64, .slabs = 8, .rounds = 1, .stages = 3, .token_groups = 2, .warp_slabs = 2};

Kernel prepare_integers(const Device& device, const FusedLinear& fused);

// Binds the first tiling that takes a run's tokens at once, or else the last.
template <class Loader, Tiling kFirst, Tiling... kRest>
Kernel bind_smallest(const Device& device, const FusedLinear& fused) {
  if constexpr (sizeof...(kRest) > 0) {
    if (tokens_in_run(fused.linear) > kFirst.tokens) return bind_smallest<Loader, kRest...>(device, fused);
  }
  return bind_gemm<Loader, kFirst>(device, fused);
}

}  // namespace tonic::gpu::streaming
