// Linear and its input's gradient for many rows, with what cuBLASLt lacks: experts, and epilogues.
// large_product.cuh has the work split and the order of summation.
//
// An epilogue starts from the rounded product, so the consumers only round their sums into shared memory and
// go on to the next tile. Further warps, the finishers, take it from there in runs of 16 bytes, as an
// elementwise kernel would. The epilogue's arithmetic and its traffic thus hide behind the next product.
//
// For SwiGLU, a tile's left half is 128 gates and its right half is their ups.

#include <array>

#include "backend/gpu/cuda/large_product.cuh"
#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/products.cuh"
#include "backend/gpu/swiglu.cuh"

namespace tonic::gpu::large {
namespace {

constexpr int kRun = 8;
using Run = Stored<Bf16, kRun>;

// After the consumers comes one more warpgroup: the producer's warp, and then the finishers'.
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kRegisters = 504;  // For one thread of each warpgroup together.
constexpr int kFinishers = kWarpgroup - kWave;

// A block's part of a tile.
struct Patch {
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
  int fills;

  int64_t cols() const { return ceil_div(width, gated ? kHalf : kSide); }
};

class Patches {
 public:
  explicit Patches(const Tiling& tiling)
      : runs_(tiling.runs),
        cols_(tiling.cols()),
        weight_rows_(tiling.weight_rows),
        step_(tiling.gated ? kHalf : kSide),
        half_step_(tiling.gated ? tiling.width : kHalf),
        fills_(tiling.fills) {}

  __device__ int fills() const { return fills_; }

  // The column of the result at which a half of the patch starts.
  __device__ int column(const Patch& patch, int half) const { return patch.first_col + half * half_step_; }

  // Calls visit(find) for each of this block's patches, where a whole warp may call find() to learn it.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const TileOrder order{runs_.used_slots(), cols_};
    for_my_tiles(order.count(), [&](int index) {
      visit([&] {
        const auto [row, col] = order[index];
        const RowRun run = runs_[row];
        const int above = rank_in_pair() * kHalf;
        return Patch{run.expert * weight_rows_, run.first + above, min(run.count - above, kHalf),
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

// The finishers set a patch's scales and biases and signal `open`. The consumers apply them, store their
// sums and signal `filled`.
struct Handover {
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
  Matrix<Bf16> bias;
  Matrix<Bf16> out;
  Matrix<Bf16> gated;
  Matrix<Bf16> gate_up;
  GluShape glu;

  explicit Epilogue(const Linear& op)
      : x_scales(op.x_scales),
        weight_scales(op.weight_scales),
        bias(op.bias),
        out(op.out),
        gated(op.gated),
        gate_up(Tensor{}),
        glu(op.glu) {}

  explicit Epilogue(const LinearInputGrad& op)
      : Epilogue(Linear{.out = op.d_x, .gated = op.gated, .glu = op.glu}) {
    gate_up = op.gate_up;
  }
};

template <bool kScaled>
__device__ __forceinline__ void hand_over(Sums& sums, bool biased, Handover& handover) {
  const int first_row = 16 * wave_index();
  const auto at_column = [](const float* vector, int j) {
    return load<2>(vector + Sums::col(0) + j / 2 * 8)[j % 2];
  };
  if constexpr (kScaled) {
    sums.for_each([&](float& sum, int i, int j) {
      sum = sum * at_column(handover.col_scales, j) * handover.row_scales[first_row + Sums::row(i)];
    });
  }
  if (biased) sums.for_each([&](float& sum, int, int j) { sum += at_column(handover.biases, j); });
  store_tile(handover.results, first_row, sums);
}

// One thread's share of a patch's epilogue.
class Finisher {
 public:
  __device__ Finisher(const Epilogue& epilogue, Handover& handover, const Patch& patch)
      : to_(epilogue), handover_(handover), patch_(patch) {}

  __device__ void set_vectors(const Patches& patches) const {
    if (!to_.x_scales && !to_.bias) return;
    const int last = (to_.bias ? to_.bias.rows : to_.weight_scales.rows) - 1;
    for (int i = thread(); i < kSide; i += kFinishers) {
      const int output = min(patch_.top + patches.column(patch_, i / kHalf) + i % kHalf, last);
      if (to_.bias) handover_.biases[i] = static_cast<float>(to_.bias.data[output]);
      if (to_.x_scales) handover_.col_scales[i] = to_.weight_scales.data[output];
      if (to_.x_scales && i < patch_.rows) handover_.row_scales[i] = to_.x_scales.data[patch_.first_row + i];
    }
  }

  template <bool kBackward>
  __device__ __forceinline__ void finish() const {
    if (!to_.gated) return copy();
    const auto gate = [&](const GluShape& glu) { kBackward ? differentiate_gates(glu) : apply_gates(glu); };

    // The finishers have little time to spare, and as constants the usual shape halves their work.
    const bool is_usual = to_.glu.slope == 1 && to_.glu.limit == kNoLimit && to_.glu.shift == 0;
    is_usual ? gate(GluShape{}) : gate(to_.glu);
  }

 private:
  __device__ static int thread() { return threadIdx.x - (kThreads - kFinishers); }

  // A run's place in the patch, and in the result.
  struct Place {
    int i;
    int j;
    int row;
    int col;
  };

  struct Gates {
    Run gate;
    Run up;
  };

  // Calls put(place, get(place)) for each of this thread's runs in the patch's first kCols columns, getting
  // one batch while it puts the one before. The last batch is filled up with repeats of the last row, which
  // store the same values again and keep the loop free of branches.
  template <int kCols, int kBatch, class Get, class Put>
  __device__ __forceinline__ void for_my_runs(int width, Get get, Put put) const {
    constexpr int kLanesInRow = kCols / kRun;
    constexpr int kStride = kFinishers / kLanesInRow;
    const int j = thread() % kLanesInRow * kRun;
    if (patch_.first_col + j >= width || patch_.rows <= 0) return;
    const auto place = [&](int first, int k) {
      const int i = min(first + k * kStride, patch_.rows - 1);
      return Place{i, j, patch_.first_row + i, patch_.first_col + j};
    };
    const auto get_batch = [&](int first) {
      std::array<decltype(get(Place{})), kBatch> batch;
#pragma unroll
      for (int k = 0; k < kBatch; ++k) batch[k] = get(place(first, k));
      return batch;
    };
    int first = thread() / kLanesInRow;
    auto next = get_batch(first);
#pragma unroll 1
    for (; first < patch_.rows; first += kBatch * kStride) {
      const auto batch = next;
      next = get_batch(first + kBatch * kStride);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) put(place(first, k), batch[k]);
    }
  }

  __device__ static Run& run_at(const Matrix<Bf16>& matrix, const Place& at, int further = 0) {
    return *reinterpret_cast<Run*>(matrix[at.row] + further + at.col);
  }

  __device__ __forceinline__ void copy() const {
    for_my_runs<kSide, 2>(
        to_.out.cols, [&](const Place& at) { return handover_.run(at.i, at.j); },
        [&](const Place& at, const Run& run) { run_at(to_.out, at) = run; });
  }

  __device__ __forceinline__ void apply_gates(const GluShape& glu) const {
    const int width = to_.gated.cols;
    for_my_runs<kHalf, 2>(
        width,
        [&](const Place& at) {
          return Gates{handover_.run(at.i, at.j), handover_.run(at.i, kHalf + at.j)};
        },
        [&](const Place& at, const Gates& runs) {
          run_at(to_.gated, at) = Run(Gated(runs.gate.widened(), runs.up.widened(), glu).value());
          if (to_.out) run_at(to_.out, at) = runs.gate;
          if (to_.out) run_at(to_.out, at, width) = runs.up;
        });
  }

  __device__ __forceinline__ void differentiate_gates(const GluShape& glu) const {
    const int width = to_.gated.cols;
    for_my_runs<kSide, 4>(
        width,
        [&](const Place& at) {
          return Gates{run_at(to_.gate_up, at), run_at(to_.gate_up, at, width)};
        },
        [&](const Place& at, const Gates& runs) {
          const Gated x(runs.gate.widened(), runs.up.widened(), glu);
          const Floats<kRun> gradient = handover_.run(at.i, at.j).widened();
          run_at(to_.out, at) = Run(x.d_gate(gradient));
          run_at(to_.out, at, width) = Run(x.d_up(gradient));
          run_at(to_.gated, at) = Run(x.value());
        });
  }

  const Epilogue& to_;
  Handover& handover_;
  Patch patch_;
};

template <class T, Inner kWeight>
using RowPipeline = Pipeline<T, Inner::along_rows, kWeight, 3>;

struct Shared {
  Channel<Stage, 3> stages;
  Handover handover;
};

template <class T, Inner kWeight>
__global__ void __cluster_dims__(kPair) __launch_bounds__(kThreads, 1)
    product(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
            const __grid_constant__ Patches patches, const __grid_constant__ Epilogue epilogue) {
  constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  constexpr int kConsumerRegisters = kFp8 ? 216 : 184;
  Shared& shared = aligned_shared_memory<Shared>();
  Handover& handover = shared.handover;
  if (threadIdx.x == 0) {
    handover.open.init(kFinishers);
    handover.filled.init(kConsumers * kWarpgroup);
    prefetch_map(x);
    prefetch_map(weight);
  }
  RowPipeline<T, kWeight> pipeline(shared.stages);
  begin_kernel();

  int handed = 0;
  if (warpgroup_index() < kConsumers) {
    claim_registers<kConsumerRegisters>();
    patches.for_each([&](auto) {
      Sums sums = pipeline.multiply(patches.fills(), [](std::byte*, int) {});
      handover.open.wait(handed++);
      hand_over<kFp8>(sums, static_cast<bool>(epilogue.bias), handover);
      handover.filled.arrive();
    });
  } else {
    yield_registers<kRegisters - kConsumers * kConsumerRegisters>();
    if (wave_index() == kConsumerWarps) {
      patches.for_each([&](auto find) {
        const Patch patch = find();
        if (lane_index() == 0) {
          pipeline.fetch({x, 0, patch.first_row}, {weight, patch.top, patches.column(patch, rank_in_pair())},
                         patches.fills());
        }
        __syncwarp();
      });
      if (lane_index() == 0) pipeline.close();
    } else {
      patches.for_each([&](auto find) {
        const Finisher finisher(epilogue, handover, find());
        finisher.set_vectors(patches);
        handover.open.arrive();
        handover.filled.wait(handed++);
        finisher.finish<kWeight == Inner::down_columns>();
        __syncwarp();
      });
    }
  }
}

template <class T, Inner kWeight>
Kernel bind_product(const Device& device, const auto& op, const Tensor& x, int64_t width, bool gated) {
  const RowRunsOf runs{op.offsets, x.rows, kSide};
  const Tiling tiling{.runs = runs,
                      .weight_rows = static_cast<int>(op.weight.rows / runs.experts()),
                      .width = static_cast<int>(width),
                      .gated = gated,
                      .fills = static_cast<int>(ceil_div(x.row_bytes(), kBoxBytes))};
  const Grid grid{paired_blocks(device, runs.slots() * tiling.cols()), kThreads,
                  sizeof(Shared) + kBoxAlignment};
  return bind_kernel("wgmma_large", device, product<T, kWeight>, grid,
                     Operand<Inner::along_rows>::boxes_of(x), Operand<kWeight>::boxes_of(op.weight), tiling,
                     op);
}

}  // namespace
}  // namespace tonic::gpu::large

namespace tonic::gpu {

double large_product_occupancy(const Device& device, int64_t rows, int64_t cols) {
  const int64_t tiles = ceil_div(rows, large::kSide) * ceil_div(cols, large::kSide);
  return static_cast<double>(rows * cols) /
         (round_up(tiles, device.multiprocessors / kPair) * large::kSide * large::kSide);
}

Kernel prepare_large_product(const Device& device, const Linear& op) {
  using large::bind_product;
  constexpr auto kInner = large::Inner::along_rows;
  const bool gated = static_cast<bool>(op.gated);
  return op.x_scales ? bind_product<Fp8, kInner>(device, op, op.x, op.result().cols, gated)
                     : bind_product<Bf16, kInner>(device, op, op.x, op.result().cols, gated);
}

Kernel prepare_large_product(const Device& device, const LinearInputGrad& op) {
  return large::bind_product<Bf16, large::Inner::down_columns>(device, op, op.d_out, op.weight.cols, false);
}

}  // namespace tonic::gpu
