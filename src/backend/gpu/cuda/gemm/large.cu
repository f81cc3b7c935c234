// Linear and its input's gradient for many rows, with what cuBLASLt lacks: experts, and epilogues.
// large.cuh has the work split.
//
// An epilogue starts from the rounded result, so the consumers only round their sums into shared memory and
// go on to the next tile. Further warps, the epilogue warps, take it from there in runs of 16 bytes, as an
// elementwise kernel would. The epilogue's arithmetic and its traffic thus hide behind the next tile.
//
// For SwiGLU, a tile's left half is 128 gates and its right half is their ups.

#include <array>

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/gemm/large.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/swiglu.cuh"

namespace tonic::gpu::large {
namespace {

constexpr int kRun = 8;
using Run = Stored<Bf16, kRun>;

// After the consumers comes one more warpgroup: the producer's warp, and then the epilogue warps'.
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kRegisters = 504;  // For one thread of each warpgroup together.
constexpr int kEpilogueThreads = kWarpgroup - kWave;

// A block's part of a tile.
struct Subtile {
  int top;  // The expert's first row of the weight.
  int first_row;
  int rows;  // May be none, or fewer.
  int first_col;
};

struct Tiling {
  RowRunsOf runs;
  int weight_rows;  // For each expert.
  int width;        // Of the result, or of its gates.
  bool gated;
  int k_tiles;

  int64_t cols() const { return ceil_div(width, gated ? kHalf : kSide); }
};

class Subtiles {
 public:
  explicit Subtiles(const Tiling& tiling)
      : runs_(tiling.runs),
        cols_(tiling.cols()),
        weight_rows_(tiling.weight_rows),
        step_(tiling.gated ? kHalf : kSide),
        half_step_(tiling.gated ? tiling.width : kHalf),
        fills_(tiling.k_tiles) {}

  __device__ int k_tiles() const { return fills_; }

  // The column of the result at which a half of the subtile starts.
  __device__ int column(const Subtile& subtile, int half) const {
    return subtile.first_col + half * half_step_;
  }

  // Calls visit(find) for each of this block's subtiles, where a whole warp may call find() to learn it.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const TileOrder order{runs_.used_slots(), cols_};
    for_my_tiles(order.count(), [&](int index) {
      visit([&] {
        const auto [row, col] = order[index];
        const RowRun run = runs_[row];
        const int above = rank_in_pair() * kHalf;
        return Subtile{run.expert * weight_rows_, run.first + above, min(run.count - above, kHalf),
                       col * step_};
      });
    });
  }

 private:
  RowRuns runs_;
  int cols_;
  int weight_rows_;
  int step_;
  int half_step_;
  int fills_;
};

// The epilogue warps set a subtile's scales and biases and signal `open`. The consumers apply them, store
// their sums and signal `filled`.
struct EpilogueBuffer {
  BoxTile<kHalf, kSide> results;
  float row_scales[kHalf];
  float col_scales[kSide];
  float biases[kSide];
  Barrier open;
  Barrier filled;

  __device__ Run run(int row, int col) const {
    const uint4 words = results.chunk(row, col);
    return std::bit_cast<Run>(words);
  }
};

// Which of the tensors are present decides what is done.
struct Epilogue {
  Matrix<float> x_scales;
  Matrix<float> weight_scales;
  Matrix<float> block_scales;
  Matrix<Bf16> bias;
  Matrix<Bf16> out;
  Matrix<Bf16> gated;
  Matrix<Bf16> gate_up;
  GluShape glu;

  explicit Epilogue(const FusedLinear& op)
      : x_scales(op.linear.x.scales),
        weight_scales(op.linear.weight.row_scales()),
        block_scales(op.linear.weight.group_scales()),
        bias(op.linear.bias),
        out(op.linear.out),
        gated(op.glu.out),
        gate_up(Tensor{}),
        glu(op.glu.shape) {}

  explicit Epilogue(const GluInputGrad& op)
      : Epilogue(
            FusedLinear{.linear = {.out = op.glu.out ? op.glu_grad.d_gate_up : op.gemm.d_x}, .glu = op.glu}) {
    gate_up = op.glu.gate_up;
  }
};

template <bool kScaled>
__device__ __forceinline__ void stage_results(Sums& sums, bool biased, EpilogueBuffer& buffer) {
  const int first_row = 16 * wave_index();
  const auto at_column = [](const float* vector, int j) {
    return load<2>(vector + Sums::col(0) + j / 2 * 8)[j % 2];
  };
  if constexpr (kScaled) {
    sums.for_each([&](float& sum, int i, int j) {
      sum = sum * at_column(buffer.col_scales, j) * buffer.row_scales[first_row + Sums::row(i)];
    });
  }
  if (biased) sums.for_each([&](float& sum, int, int j) { sum += at_column(buffer.biases, j); });
  store_tile(buffer.results, first_row, sums);
}

// One thread's share of a subtile's epilogue.
class EpilogueThread {
 public:
  __device__ EpilogueThread(const Epilogue& epilogue, EpilogueBuffer& buffer, const Subtile& subtile)
      : to_(epilogue), buffer_(buffer), subtile_(subtile) {}

  __device__ void set_vectors(const Subtiles& subtiles) const {
    if (!to_.x_scales && !to_.bias) return;
    const int last = max(to_.bias.rows, to_.weight_scales.rows) - 1;
    for (int i = thread(); i < kSide; i += kEpilogueThreads) {
      const int output = min(subtile_.top + subtiles.column(subtile_, i / kHalf) + i % kHalf, last);
      if (to_.bias) buffer_.biases[i] = static_cast<float>(to_.bias.data[output]);
      if (to_.x_scales) buffer_.col_scales[i] = to_.weight_scales ? to_.weight_scales.data[output] : 1;
      if (to_.x_scales && i < subtile_.rows)
        buffer_.row_scales[i] = to_.x_scales.data[subtile_.first_row + i];
    }
  }

  template <bool kBackward>
  __device__ __forceinline__ void finish() const {
    if (!to_.gated) return copy();
    const auto gate = [&](const GluShape& glu) { kBackward ? differentiate_gates(glu) : apply_gates(glu); };

    // The epilogue warps have little time to spare, and constants halve their work.
    const auto [slope, limit, shift, cubic] = to_.glu;
    if (cubic != 0) return gate({.slope = slope, .cubic = cubic});
    const bool is_plain = slope == 1 && limit == kNoLimit && shift == 0;
    is_plain ? gate(GluShape{}) : gate({slope, limit, shift});
  }

 private:
  __device__ static int thread() { return threadIdx.x - (kThreads - kEpilogueThreads); }

  // A run's place in the subtile, and in the result.
  struct Coord {
    int i;
    int j;
    int row;
    int col;
  };

  struct Gates {
    Run gate;
    Run up;
  };

  // Calls put(place, get(place)) for each of this thread's runs in the subtile's first kCols columns, getting
  // one batch while it puts the one before. The last batch is filled up with repeats of the last row, which
  // store the same values again and keep the loop free of branches.
  template <int kCols, int kBatch, class Get, class Put>
  __device__ __forceinline__ void for_my_runs(int width, Get get, Put put) const {
    constexpr int kLanesInRow = kCols / kRun;
    constexpr int kStride = kEpilogueThreads / kLanesInRow;
    const int j = thread() % kLanesInRow * kRun;
    if (subtile_.first_col + j >= width || subtile_.rows <= 0) return;
    const auto coord = [&](int first, int k) {
      const int i = min(first + k * kStride, subtile_.rows - 1);
      return Coord{i, j, subtile_.first_row + i, subtile_.first_col + j};
    };
    const auto get_batch = [&](int first) {
      std::array<decltype(get(Coord{})), kBatch> batch;
#pragma unroll
      for (int k = 0; k < kBatch; ++k) batch[k] = get(coord(first, k));
      return batch;
    };
    int first = thread() / kLanesInRow;
    auto next = get_batch(first);
#pragma unroll 1
    for (; first < subtile_.rows; first += kBatch * kStride) {
      const auto batch = next;
      next = get_batch(first + kBatch * kStride);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) put(coord(first, k), batch[k]);
    }
  }

  __device__ static Run& run_at(const Matrix<Bf16>& matrix, const Coord& at, int further = 0) {
    return *reinterpret_cast<Run*>(matrix[at.row] + further + at.col);
  }

  __device__ __forceinline__ void copy() const {
    for_my_runs<kSide, 2>(
        to_.out.cols, [&](const Coord& at) { return buffer_.run(at.i, at.j); },
        [&](const Coord& at, const Run& run) { run_at(to_.out, at) = run; });
  }

  __device__ __forceinline__ void apply_gates(const GluShape& glu) const {
    const int width = to_.gated.cols;
    for_my_runs<kHalf, 2>(
        width,
        [&](const Coord& at) {
          return Gates{buffer_.run(at.i, at.j), buffer_.run(at.i, kHalf + at.j)};
        },
        [&](const Coord& at, const Gates& runs) {
          run_at(to_.gated, at) = Run(Gated(runs.gate.widened(), runs.up.widened(), glu).value());
          if (to_.out) run_at(to_.out, at) = runs.gate;
          if (to_.out) run_at(to_.out, at, width) = runs.up;
        });
  }

  __device__ __forceinline__ void differentiate_gates(const GluShape& glu) const {
    const int width = to_.gated.cols;
    for_my_runs<kSide, 4>(
        width,
        [&](const Coord& at) {
          return Gates{run_at(to_.gate_up, at), run_at(to_.gate_up, at, width)};
        },
        [&](const Coord& at, const Gates& runs) {
          const Gated x(runs.gate.widened(), runs.up.widened(), glu);
          const Floats<kRun> gradient = buffer_.run(at.i, at.j).widened();
          run_at(to_.out, at) = Run(x.d_gate(gradient));
          run_at(to_.out, at, width) = Run(x.d_up(gradient));
          run_at(to_.gated, at) = Run(x.value());
        });
  }

  const Epilogue& to_;
  EpilogueBuffer& buffer_;
  Subtile subtile_;
};

template <class Loader, Major kWeight>
struct Shared {
  PairedPipeline<Loader, Major::k, kWeight, 3> pipeline;
  EpilogueBuffer buffer;
};

template <class Loader, Major kWeight>
__global__ void __cluster_dims__(kPair) __launch_bounds__(kThreads, 1)
    large_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
               const __grid_constant__ Subtiles subtiles, const __grid_constant__ Epilogue epilogue) {
  constexpr int kConsumerRegisters = Loader::kIsFp8 ? 216 : 184;
  auto& shared = aligned_shared_memory<Shared<Loader, kWeight>>();
  auto& pipeline = shared.pipeline;
  EpilogueBuffer& buffer = shared.buffer;
  if (threadIdx.x == 0) {
    buffer.open.init(kEpilogueThreads);
    buffer.filled.init(kConsumers * kWarpgroup);
    prefetch_map(x);
    prefetch_map(weight);
  }
  pipeline.init();
  begin_kernel();

  int staged = 0;
  if (warpgroup_index() < kConsumers) {
    claim_registers<kConsumerRegisters>();
    auto mainloop = pipeline.mainloop();
    const auto locate = pipeline.locator(warpgroup_index());
    subtiles.for_each([&](auto find) {
      BlockScales scales;
      if constexpr (Loader::kHasBlockScales) {
        const Subtile subtile = find();
        scales = {epilogue.block_scales, subtile.top + subtiles.column(subtile, 0),
                  subtile.top + subtiles.column(subtile, 1)};
      }
      Sums sums = mainloop.run(subtiles.k_tiles(), scales, locate);
      buffer.open.wait(staged++);
      stage_results<Loader::kIsFp8>(sums, static_cast<bool>(epilogue.bias), buffer);
      buffer.filled.arrive();
    });
  } else {
    yield_registers<kRegisters - kConsumers * kConsumerRegisters>();
    if (wave_index() == kConsumerWarps) {
      PipelineState at;
      subtiles.for_each([&](auto find) {
        const Subtile subtile = find();
        if (lane_index() == 0) {
          pipeline.fetch(at, {x, 0, subtile.first_row},
                         {weight, subtile.top, subtiles.column(subtile, rank_in_pair())}, subtiles.k_tiles());
        }
        __syncwarp();
      });
      if (lane_index() == 0) pipeline.drain(at);
    } else {
      subtiles.for_each([&](auto find) {
        const EpilogueThread mine(epilogue, buffer, find());
        mine.set_vectors(subtiles);
        buffer.open.arrive();
        buffer.filled.wait(staged++);
        mine.finish<kWeight == Major::mn>();
        __syncwarp();
      });
    }
  }
}

template <class Loader, Major kWeight>
Kernel bind_gemm(const Device& device, const auto& fused, const auto& op, const Tensor& x, int64_t width,
                 bool gated) {
  const RowRunsOf runs{op.offsets, x.rows, kSide};
  const Tiling tiling{.runs = runs,
                      .weight_rows = static_cast<int>(op.weight.rows / runs.experts()),
                      .width = static_cast<int>(width),
                      .gated = gated,
                      .k_tiles = static_cast<int>(ceil_div(x.row_bytes(), kBoxBytes))};
  const Grid grid{paired_blocks(device, runs.slots() * tiling.cols()), kThreads,
                  sizeof(Shared<Loader, kWeight>) + kBoxAlignment};
  return bind_kernel("wgmma_large", device, large_gemm<Loader, kWeight>, grid, Operand<Major::k>::boxes_of(x),
                     Operand<kWeight>::boxes_of(op.weight), tiling, fused);
}

}  // namespace
}  // namespace tonic::gpu::large

namespace tonic::gpu {

double large_gemm_occupancy(const Device& device, int64_t rows, int64_t cols) {
  const int64_t tiles = ceil_div(rows, large::kSide) * ceil_div(cols, large::kSide);
  return static_cast<double>(rows * cols) /
         (round_up(tiles, device.multiprocessors / kPair) * large::kSide * large::kSide);
}

Kernel prepare_large_gemm(const Device& device, const FusedLinear& op) {
  return for_direct_loader(op.linear, [&]<class Loader>(Loader) {
    return large::bind_gemm<Loader, Major::k>(device, op, op.linear, op.linear.x, op.result().cols,
                                              op.has_epilogue());
  });
}

Kernel prepare_large_gemm(const Device& device, const GluInputGrad& op) {
  return large::bind_gemm<DirectLoader<Bf16>, Major::mn>(device, op, op.gemm, op.gemm.d_out, op.gemm.d_x.cols,
                                                         false);
}

}  // namespace tonic::gpu
