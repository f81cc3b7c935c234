// The widening GEMM for many tokens, on wgmma, in the order of widening.cuh.
//
// widening_inputs.cu first permutes each token into that order. Persistent blocks then take tiles of 128 rows
// of one expert's weights, by up to 128 of its tokens. One warp streams the codes and another the tokens.
// Each of two warpgroups takes 64 rows, and widens a few steps while those before are multiplied.
//
// At 128 tokens, those are four times the codes' bytes, and more than the L2 cache can give every SM at once.
// So where a dense GEMM has many tiles, blocks work in pairs and multicast them. Where it has few, they split
// the tiles.
//
// A lane's two rows are a gate and its up, or else two neighbouring outputs.

#include "backend/gpu/cuda/gemm/input_row.cuh"
#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/widening_tiles.cuh"
#include "backend/gpu/steps.h"

namespace tonic::gpu::widening {
namespace {

// A lane's two rows of a tile, from which it takes one chunk in each round.
template <class Loader>
class MyRows {
 public:
  __device__ MyRows(const Operands<Loader>& op, const Tile& tile)
      : op_(op), expert_(tile.run.expert), output_(tile.first_output + in_tile(0)) {
    for (int i = 0; i < 2; ++i) {
      scales_[i] = op.scales[in_weights(i)];
      asm("" : "+l"(scales_[i]));  // Or the address is worked out again in every round.
    }
    for (int round = 0; round < kBoxRounds; ++round) read_scales(tile.first_part, round);
  }

  __device__ int output() const { return output_; }
  __device__ RowFinish finish(int i) const { return op_.finish_of(in_weights(i)); }

  __device__ uint4 codes(const Codes& stage, int i, unsigned round) const {
    return stage.chunk(in_tile(i), 8 * chunk_in(round));
  }

  // For a round of one box. It starts reading that round's scales of the next.
  __device__ std::array<Loader, 2> take_loaders(int round, int next_box) {
    const std::array loaders = {Loader(next_[round][0]), Loader(next_[round][1])};
    read_scales(next_box, round);
    return loaders;
  }

 private:
  __device__ static unsigned chunk_in(int round) { return round * kRoundChunks + threadIdx.x % kRoundChunks; }

  __device__ int in_tile(int i) const {
    const int pair = wave_index() % kConsumerWarps * 8 + my_row_of_eight();
    return op_.gated ? i * kRows / 2 + pair : 2 * pair + i;
  }

  __device__ int in_weights(int i) const {
    return op_.weight_row(expert_, op_.gated ? output_ : output_ + i, i);
  }

  __device__ void read_scales(int box, int round) {
    for (int i = 0; i < 2; ++i)
      next_[round][i] = op_.scale_of(scales_[i], box * kBoxChunks + chunk_in(round));
  }

  const Operands<Loader>& op_;
  int expert_;
  int output_;
  const typename Loader::Scale* scales_[2];
  HeldScale<Loader> next_[kBoxRounds][2];
};

// Starts the products of a box. The inputs of each round are released during the next, unless it `begins` a
// walk.
template <Reach kReach, class Sums, class Loader>
__device__ __forceinline__ void start_box(Sums& sums, auto& shared, Passed& passed,
                                          const Operands<Loader>& op, MyRows<Loader>& rows, int box,
                                          int next_box, bool begins) {
  constexpr int kOctetInputs = 8 * kRoundChunks;
  const Codes& stage = shared.codes.receive(passed.codes);
  uint4 chunks[kBoxRounds][2];
  for (int n = 0; n < 2 * kBoxRounds; ++n) chunks[n / 2][n % 2] = rows.codes(stage, n % 2, n / 2);
#pragma unroll
  for (int round = 0; round < kBoxRounds; ++round) {
    const auto loaders = rows.take_loaders(round, next_box);
    if (round > 0 && box * kBoxRounds + round == op.rounds()) break;
    const auto& inputs = shared.inputs.receive(passed.inputs++);
#pragma unroll
    for (int octet = 0; octet < kOctets<Loader>; ++octet) {
      await_wgmma<1>();
      if (octet == 1 && (round > 0 || !begins))
        shared.inputs.template release_by_warp<kReach>(passed.inputs - 2);
      Fragments<16, kOctetInputs> weights;
      for (int i = 0; i < 2; ++i)
        widen_octet<false>(weights.words[0], i, chunks[round][i], octet, loaders[i]);
      begin_wgmma(weights);
      start_held_dot_rows(sums, weights, inputs, octet * kOctetInputs);
      commit_wgmma();
    }
  }
  shared.codes.template release_by_warp<Reach::block>(passed.codes++);
}

// Adds the parts that are walked together with this one, in the order of for_boxes().
template <Reach kReach, class Sums, class Loader>
__device__ __forceinline__ void add_parts(Sums& total, auto& shared, Passed& passed,
                                          const Operands<Loader>& op, MyRows<Loader>& rows, int part,
                                          int abreast) {
  constexpr int kMostAbreast = parts_abreast(4 * Sums::kMyCols);
  Sums sums[kMostAbreast] = {};
  begin_wgmma(sums);
#pragma unroll 1
  for (int first = part; first < op.boxes(); first += Loader::kParts) {
    const int end = kMostAbreast == 1 ? first + 1 : min(first + abreast, op.boxes());
    const int after = first + Loader::kParts < op.boxes() ? first + Loader::kParts : part + abreast;
#pragma unroll
    for (int n = 0; n < kMostAbreast; ++n) {
      if (n > 0 && first + n == end) break;
      start_box<kReach>(sums[n], shared, passed, op, rows, first + n,
                        first + n + 1 < end ? first + n + 1 : after, first + n == part);
    }
  }
  await_wgmma<0>(sums);
  shared.inputs.template release_by_warp<kReach>(passed.inputs - 1);
  for (const Sums& one : sums) add_part<Loader>(total, one);
}

// Whether this warp is the last of those with the same rows of a split tile. Its `sums` then become the
// total.
template <class Loader, class Sums>
__device__ __forceinline__ bool join_parts(const SharedParts& parts, const Tile& tile, Sums& sums) {
  const auto for_mine = [&](int part, auto visit) {
    float* mine = parts.sums[tile.index * Loader::kParts + part] + threadIdx.x % kConsumerThreads;
    sums.for_each([&](float& sum, int i, int j) { visit(sum, mine + (2 * j + i) * kConsumerThreads); });
  };
  for_mine(tile.first_part, [](float sum, float* shared) { *shared = sum; });
  __syncwarp();
  int* arrivals = parts.arrivals + tile.index * kConsumerWarps + wave_index() % kConsumerWarps;
  const int earlier = lane_index() == 0
                          ? __nv_atomic_fetch_add(arrivals, 1, __NV_ATOMIC_ACQ_REL, __NV_THREAD_SCOPE_DEVICE)
                          : 0;
  if (shuffle(earlier, 0) < Loader::kParts - 1) return false;
  __syncwarp();

  constexpr int kPartsInFlight = kMostTokens / 4 / Sums::kMyCols;
  sums = {};
#pragma unroll kPartsInFlight
  for (int part = 0; part < Loader::kParts; ++part)
    for_mine(part, [](float& sum, const float* shared) { sum += __ldcg(shared); });
  return true;
}

template <class Loader, int N>
__device__ __forceinline__ Floats<N> finished(const Floats<N>& sum, const RowFinish& row) {
  return rounded<Bf16>((Loader::kHasRowScales ? sum * row.scale : sum) + static_cast<float>(row.bias));
}

// Two tokens at a time, since rounding a pair is much the quicker. A lane's pairs are eight tokens apart.
template <bool kGated, class Loader, class Sums>
__device__ __forceinline__ void store_results(const Operands<Loader>& op, const RowRun& run, int output,
                                              const Sums& sums, const RowFinish (&finishes)[2]) {
  Bf16* target = op.out[run.first + Sums::col(0)] + output;
  const int tokens = output < op.out.cols ? run.count - Sums::col(0) : 0;
  const int width = op.out.cols;
#pragma unroll
  for (int j = 0; j < Sums::kMyCols; j += 2) {
    const auto results = [&](int i) {
      return finished<Loader, 2>({sums.values[i][j], sums.values[i][j + 1]}, finishes[i]);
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

template <int kTokens, Reach kReach, class Loader>
__device__ __forceinline__ void multiply_tile(auto& shared, Passed& passed, const Operands<Loader>& op,
                                              const SharedParts& parts, const Tile& tile) {
  using Sums = WarpTile<16, kTokens>;
  MyRows<Loader> rows(op, tile);
  const RowFinish finishes[] = {rows.finish(0), rows.finish(1)};
  Sums total{};
#pragma unroll 1
  for (int part = tile.first_part; part < min(tile.end_part, op.boxes()); part += tile.abreast)
    add_parts<kReach>(total, shared, passed, op, rows, part, tile.abreast);
  if (kReach == Reach::block && parts.sums && !join_parts<Loader>(parts, tile, total)) return;
  op.gated ? store_results<true>(op, tile.run, rows.output(), total, finishes)
           : store_results<false>(op, tile.run, rows.output(), total, finishes);
}

template <int kTokens, Reach kReach, class Loader>
__device__ __forceinline__ void run_block(const Operands<Loader>& op, const TensorMap& codes,
                                          const TensorMap& permuted, const RowRuns& runs,
                                          const SharedParts& parts) {
  constexpr int kTeams = teams_for(kTokens);
  constexpr bool kIsLarge = kTokens == kMostTokens;
  const int warp = shuffle(wave_index(), 0);
  const int producer = warp - kTeams * kConsumerWarps;
  const int team = kTeams == 1 ? 0 : producer < 0 ? warp / kConsumerWarps : producer / kProducerWarps;
  auto& shared = *kept(aligned_shared_memory<Rings<Loader, kTokens>[kTeams]>() + team);
  if (producer == team * kProducerWarps && lane_index() == 0) {
    prefetch_map(codes);
    prefetch_map(permuted);
    shared.codes.init(kConsumerWarps);
    shared.inputs.init(kConsumerWarps * (kReach == Reach::pair ? kPair : 1));
  }
  kReach == Reach::pair ? synchronize_pair() : __syncthreads();
  admit_next_kernel();
  // In a dense GEMM only the tokens' producer need wait, since all that is written depends on the tokens.
  if (runs.routed()) wait_for_earlier_kernels();
  const auto for_tiles = [&](auto visit) {
    for_my_tiles<kReach, kTokens>(op, runs, team, static_cast<bool>(parts.sums), visit);
  };

  Passed passed;
  if (warpgroup_index() >= kTeams * kConsumerThreads / kWarpgroup) {
    if constexpr (kIsLarge) yield_registers<40>();
    if (producer == team * kProducerWarps) {
      const Reuse reuse = runs.slots() == 1 ? Reuse::never : Reuse::normal;
      for_tiles([&](const Tile& tile) { stream_codes(shared, passed, op, codes, tile, reuse); });
    } else if (producer == team * kProducerWarps + 1) {
      wait_for_earlier_kernels();
      for_tiles([&](const Tile& tile) { stream_inputs<kReach>(shared, passed, op, permuted, tile); });
      if (kReach == Reach::pair) shared.inputs.drain(passed.inputs);
    }
  } else {
    if constexpr (kIsLarge) claim_registers<232>();
    for_tiles([&](const Tile& tile) {
      if constexpr (kIsLarge && kReach == Reach::block) {  // Experts have any number of tokens.
        if (tile.run.count <= 32) return multiply_tile<32, kReach>(shared, passed, op, parts, tile);
        if (tile.run.count <= 64) return multiply_tile<64, kReach>(shared, passed, op, parts, tile);
      }
      multiply_tile<kTokens, kReach>(shared, passed, op, parts, tile);
    });
  }
}

// A large block's producers are a whole warpgroup, which hands its registers on.
constexpr int threads_in_block(int tokens) {
  return teams_for(tokens) *
         (kConsumerThreads + (tokens == kMostTokens ? kWarpgroup : kProducerWarps * kWave));
}

// With few tokens, it leaves some to the small kernels on either side.
constexpr int registers_for(int tokens) {
  return tokens == 16 ? 80 : tokens == 32 ? 96 : tokens == 64 ? 144 : 168;
}

template <class Loader, int kTokens>
__global__ void __maxnreg__(registers_for(kTokens))
    widening_many(const __grid_constant__ Operands<Loader> op, const __grid_constant__ TensorMap codes,
                  const __grid_constant__ TensorMap permuted, const __grid_constant__ RowRuns runs,
                  const __grid_constant__ SharedParts parts) {
  run_block<kTokens, Reach::block>(op, codes, permuted, runs, parts);
}

template <class Loader>
__global__ void __cluster_dims__(kPair) __launch_bounds__(threads_in_block(kMostTokens), 1)
    widening_pairs(const __grid_constant__ Operands<Loader> op, const __grid_constant__ TensorMap codes,
                   const __grid_constant__ TensorMap permuted, const __grid_constant__ RowRuns runs,
                   const __grid_constant__ SharedParts parts) {
  run_block<kMostTokens, Reach::pair>(op, codes, permuted, runs, parts);
}

template <class Loader, int kTokens = 16>
Kernel bind_many(const Device& device, const FusedLinear& fused) {
  constexpr int kFewestBoxesInPart = 2;
  const Linear& op = fused.linear;
  if constexpr (kTokens < kMostTokens) {
    if (op.offsets || op.x.rows > kTokens) return bind_many<Loader, 2 * kTokens>(device, fused);
  }
  const RowRunsOf runs{op.offsets, op.x.rows, kTokens};
  const int64_t tiles = runs.slots() * ceil_div(op.out.cols, kRows);
  const bool splits = !op.offsets &&
                      ceil_div(tiles * Loader::kParts, device.multiprocessors) < Loader::kParts &&
                      op.weight.row_bytes() >= Loader::kParts * kFewestBoxesInPart * kBoxBytes;
  const bool pairs = !op.offsets && !splits && kTokens == kMostTokens;

  Steps steps;
  const Tensor permuted = steps.scratch(DType::bf16, op.x.rows, round_up(op.x.cols, kRoundInputs<Loader>));
  SharedPartsOf parts;
  if (splits)
    parts = {steps.scratch(DType::f32, tiles * Loader::kParts, kRows * kTokens),
             steps.scratch(DType::i32, tiles, kConsumerWarps)};
  steps.add(prepare_permuted_inputs(device, fused, {permuted, Loader::kChunkValues, parts.arrivals}));
  const Grid grid{pairs ? large::paired_blocks(device, tiles) : blocks(device.multiprocessors),
                  threads_in_block(kTokens),
                  sizeof(Rings<Loader, kTokens>[teams_for(kTokens)]) + kBoxAlignment};
  const auto kernel = pairs ? widening_pairs<Loader> : widening_many<Loader, kTokens>;
  leave_shared_for_others(kernel);
  const std::string name = pairs ? "pairs" : std::to_string(kTokens) + (splits ? "_split" : "");
  steps.add(bind_kernel("widening_" + name, device, kernel, grid, fused, BoxesOf{op.weight, kRows / 2},
                        BoxesOf{permuted, tokens_in_copy(kTokens)}, runs, parts));
  return steps.kernel();
}

}  // namespace
}  // namespace tonic::gpu::widening

namespace tonic::gpu {

bool fits_widening_many(const FusedLinear& op) {
  const Linear& linear = op.linear;
  const bool fits_prologue = !linear.offsets && !op.quantize.x && fits_input_row(linear.x);
  return is_widened(linear) && linear.out.cols % 2 == 0 && !op.rope.out &&
         !(op.has_epilogue() && linear.out) && (!op.has_prologue() || fits_prologue);
}

Kernel prepare_widening_many(const Device& device, const FusedLinear& op) {
  return for_widening_loader(op.linear.weight.encoding, [&]<class Loader>(std::type_identity<Loader>) {
    return widening::bind_many<Loader>(device, op);
  });
}

}  // namespace tonic::gpu
