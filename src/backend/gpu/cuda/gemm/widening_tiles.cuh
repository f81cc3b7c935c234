#pragma once

// How widening_many.cu's work is shared out, and how its operands reach shared memory.

#include "backend/gpu/cuda/gemm/large.cuh"
#include "backend/gpu/cuda/gemm/widening.cuh"
#include "backend/gpu/swiglu.cuh"

namespace tonic::gpu::widening {

// A team takes a tile at a time. It has two consumer warpgroups, two producer warps and its own rings.
constexpr int kConsumerThreads = 2 * kWarpgroup;
constexpr int kConsumerWarps = kConsumerThreads / kWave;
constexpr int kProducerWarps = 2;
constexpr int kRows = 2 * kGroupRows;
constexpr int kMostTokens = 128;

// With few tokens, the products are too short to hide the widening, and a second team fills the gaps.
constexpr int teams_for(int tokens) { return tokens <= 32 ? 2 : 1; }

// Memory brings two boxes of a row at a time, and those are of different parts. So where memory sets the
// pace, and the registers allow it, two parts are summed side by side.
constexpr int parts_abreast(int tokens) { return tokens <= 64 ? 2 : 1; }

constexpr int tokens_in_copy(int tokens) { return std::min(tokens, 32); }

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

  __device__ int rounds() const { return ceil_div(this->chunks(), kRoundChunks); }
  __device__ int boxes() const { return ceil_div(this->chunks(), kBoxChunks); }

  // The row of the weights for an output, or for its gate or up. Outputs past the last repeat it.
  __device__ int weight_row(int expert, int output, bool is_up) const {
    const int width = out.cols;
    return (gated ? 2 * expert + is_up : expert) * width + min(output, width - 1);
  }

  __device__ RowFinish finish_of(int row) const {
    RowFinish finish{bias != nullptr ? bias[row] : Bf16(-0.0F), 1.0F};
    if constexpr (Loader::kHasRowScales) finish.scale = this->scales.data[row];
    return finish;
  }
};

struct SharedPartsOf {
  Tensor sums;
  Tensor arrivals;
};

// Where tiles are too few to fill the GPU, each of their parts is a team's work. A warp leaves its sums here
// and counts its arrival, and the last to arrive adds them all, in order.
struct SharedParts {
  Matrix<float> sums;  // A row for each part of each tile. Absent if tiles are not split.
  int* arrivals;       // For each warp of each tile.

  explicit SharedParts(const SharedPartsOf& of) : sums(of.sums), arrivals(of.arrivals.data<int>()) {}
};

// Some parts of kRows rows of the weights, by a run of tokens.
struct Tile {
  RowRun run;
  int first_output;
  int index;
  int first_part;
  int end_part;
  int abreast;  // Parts that are walked together.
};

// By a whole warp: calls visit(tile) for each of its team's. The blocks of a pair take neighbouring rows for
// the same tokens.
template <Reach kReach, int kTokens, class Loader, class Visit>
__device__ __forceinline__ void for_my_tiles(const Operands<Loader>& op, const RowRuns& runs, int team,
                                             bool is_split, Visit visit) {
  const int outputs = op.gated ? kRows / 2 : kRows;
  const int across = ceil_div(op.out.cols, outputs);
  if constexpr (kReach == Reach::pair) {
    const large::TileOrder order{static_cast<int>(ceil_div(across, kPair)), runs.slots()};
    large::for_my_tiles(order.count(), [&](int index) {
      const auto [rows, slot] = order[index];
      visit(Tile{runs[slot], (rows * kPair + rank_in_pair()) * outputs, index, 0, Loader::kParts, 1});
    });
  } else {
    constexpr bool kIsOneRun = kTokens < kMostTokens;
    // The shuffle tells the compiler that the lanes agree.
    const int slots = kIsOneRun ? 1 : shuffle(runs.used_slots(), 0);
    const int count = slots * across * (is_split ? Loader::kParts : 1);
#pragma unroll 1
    for (int piece = team * gridDim.x + blockIdx.x; piece < count; piece += teams_for(kTokens) * gridDim.x) {
      const int index = is_split ? piece / Loader::kParts : piece;
      const int part = is_split ? piece % Loader::kParts : 0;
      const RowRun run = kIsOneRun ? RowRun{.count = static_cast<int>(op.out.rows)} : runs[index / across];
      visit(Tile{run, (kIsOneRun ? index : index % across) * outputs, index, part,
                 is_split ? part + 1 : Loader::kParts, is_split ? 1 : parts_abreast(run.count)});
    }
  }
}

using Codes = BoxTile<kRows, kBoxBytes / 2>;  // Counted as if they were 16-bit elements.

// Where memory sets the pace, the tokens queue behind the codes, so their ring must reach as far ahead. Such
// a kernel also leaves room for the small ones on either side of it.
template <class Loader, int kTokens>
struct Rings {
  using Inputs = BoxTile<kTokens, kRoundInputs<Loader>>;

  static constexpr int kCodeStages = kTokens == kMostTokens ? 6 : kTokens == 32 ? 3 : 4;
  static constexpr int kBytes = ((kTokens == kMostTokens ? 224 : 208) << 10) / teams_for(kTokens);

  RingBuffer<Codes, kCodeStages> codes;
  RingBuffer<Inputs, (kBytes - kCodeStages * sizeof(Codes)) / sizeof(Inputs)> inputs;
};

// How many items of each ring a thread has seen.
struct Passed {
  unsigned codes = 0;
  unsigned inputs = 0;
};

template <class Loader, class Visit>
__device__ __forceinline__ void for_boxes(const Operands<Loader>& op, const Tile& tile, Visit visit) {
#pragma unroll 1
  for (int part = tile.first_part; part < tile.end_part; part += tile.abreast) {
#pragma unroll 1
    for (int first = part; first < op.boxes(); first += Loader::kParts) {
#pragma unroll 1
      for (int box = first; box < min(first + tile.abreast, op.boxes()); ++box) visit(box);
    }
  }
}

// Two lanes bring half of the rows each: with SwiGLU, the gates and the ups. Scales are too few to copy, and
// are only brought as far as the L2 cache. Teams that share a tile each ask for some of those.
//
// The first stages may be filled while the kernel before is running, whose loads would queue behind a burst.
template <class Loader, int kTokens>
__device__ __forceinline__ void stream_codes(Rings<Loader, kTokens>& shared, Passed& passed,
                                             const Operands<Loader>& op, const TensorMap& codes,
                                             const Tile& tile, Reuse reuse) {
  const int half = lane_index();
  const int row =
      op.weight_row(tile.run.expert, tile.first_output, false) + half * (op.gated ? op.out.cols : kRows / 2);
  const auto scales_from = [&](int part) {
    return min(int64_t{row} + part * (kRows / 2 / Loader::kParts), op.scales.rows) * op.scales.cols / 16 * 16;
  };
  if (const int count = scales_from(tile.end_part) - scales_from(tile.first_part);
      !Loader::kHasRowScales && half < 2 && count > 0)
    prefetch(op.scales.data + scales_from(tile.first_part), count * sizeof *op.scales.data);
  for_boxes(op, tile, [&](int box) {
    if (kTokens < kMostTokens && passed.codes > 0 && passed.codes < shared.kCodeStages)
      shared.codes.receive(passed.codes - 1);
    const auto [stage, filled] = shared.codes.reserve(passed.codes++);
    if (half < 2) copy_boxes(stage.boxes[0][half * kRows / 2], codes, row, box, filled, reuse);
    __syncwarp();
    if (half == 0) filled.arrive_expecting(sizeof stage);
  });
}

// A lane for each copy, and in a pair each block makes every other one for both. Tokens that do not exist are
// whatever lies there, and their sums are dropped.
template <Reach kReach, class Loader, int kTokens>
__device__ __forceinline__ void stream_inputs(Rings<Loader, kTokens>& shared, Passed& passed,
                                              const Operands<Loader>& op, const TensorMap& permuted,
                                              const Tile& tile) {
  constexpr int kBoxes = Rings<Loader, kTokens>::Inputs::kBoxes;
  constexpr int kTokensInCopy = tokens_in_copy(kTokens);
  const int copies = ceil_div(tile.run.count, kTokensInCopy) * kBoxes;
  const int copy = kReach == Reach::pair ? lane_index() * kPair + rank_in_pair() : lane_index();
  const int token = copy / kBoxes * kTokensInCopy;
  for_boxes(op, tile, [&](int box) {
#pragma unroll 1
    for (int round = box * kBoxRounds; round < min((box + 1) * kBoxRounds, op.rounds()); ++round) {
      const auto [stage, filled] = shared.inputs.reserve(passed.inputs++);
      if (copy < copies) {
        copy_boxes<kReach>(stage.boxes[copy % kBoxes][token], permuted, tile.run.first + token,
                           round * kBoxes + copy % kBoxes, filled);
      }
      __syncwarp();
      if (lane_index() == 0) filled.arrive_expecting(copies * kTokensInCopy * kBoxBytes);
    }
  });
}

}  // namespace tonic::gpu::widening
