// Every product but the skinny ones. A block takes a square tile of the output. With a side of 256, one step
// of both factors is all 64 KB of LDS, and each SIMD has two waves of 64 x 128 outputs. A side of 128 is for
// grids that would otherwise leave compute units idle.
//
// Each output walks the depth in order, in one accumulator.

#include "backend/gpu/hip/gemm_epilogue.cuh"
#include "backend/gpu/hip/gemm_operands.cuh"

namespace tonic::gpu {
namespace {

// A factor whose depth is contiguous, on its way to a Panel.
template <class Lines>
class StagedRows {
 public:
  __device__ explicit StagedRows(const Lines& lines) : lines_(lines) {}

  __device__ int whole_steps() const { return lines_.whole_steps(); }

  template <bool kWhole>
  __device__ __forceinline__ void fetch(int step) {
#pragma unroll
    for (int i = 0; i < patch_.kRows; ++i)
      patch_.rows[i] = lines_.template fetch<kWhole>(patch_.first_row() + i, step, patch_.chunk());
  }

  template <int kSide>
  __device__ __forceinline__ void put(Panel<kSide>& panel) const {
#pragma unroll
    for (int i = 0; i < patch_.kRows; ++i)
      panel.at(patch_.first_row() + i, patch_.chunk()) = Lines::widened(patch_.rows[i]);
  }

 private:
  Lines lines_;
  Patch<kStepChunks, typename Lines::Held> patch_;
};

// The same for one whose lines are columns of a 16-bit matrix, and whose depth is `rows` of it.
template <int kSide>
class StagedColumns {
 public:
  static constexpr int kStepRows = kStepBytes / sizeof(Bf16);

  template <class T>
  __device__ StagedColumns(Matrix<T> matrix, int64_t first_row, int rows, int first_col, int count)
      : first_(reinterpret_cast<const std::byte*>(matrix[first_row] + first_col)),
        stride_(matrix.cols * sizeof(Bf16)),
        rows_(rows),
        bytes_(count * sizeof(T)) {}

  __device__ int whole_steps() const { return bytes_ % kChunkBytes == 0 ? rows_ / kStepRows : 0; }

  template <bool kWhole>
  __device__ __forceinline__ void fetch(int step) {
    const std::byte* first = first_ + int64_t{step} * kStepRows * stride_;
    const int byte = patch_.chunk() * kChunkBytes < bytes_ ? patch_.chunk() * kChunkBytes : 0;
#pragma unroll
    for (int i = 0; i < patch_.kRows; ++i) {
      const int row = patch_.first_row() + i;
      const std::byte* source = first + static_cast<uint32_t>(row * stride_ + byte);
      patch_.rows[i] = kWhole ? load_chunk(source)
                              : load_chunk(source, step * kStepRows + row < rows_ ? bytes_ - byte : 0);
    }
  }

  __device__ __forceinline__ void put(Panel<kSide>& panel) const { put_columns(panel, patch_); }

 private:
  const std::byte* first_;
  int stride_;
  int rows_;
  int bytes_;
  Patch<kSide / 8> patch_;
};

// A factor whose lines are its columns.
template <class T>
struct ColumnsOf {
  using Element = T;

  Matrix<T> values;
  int64_t height;

  explicit ColumnsOf(const Stack& stack) : values(stack.factor.values), height(stack.height) {}
};

template <int kSide, class Rows>
__device__ auto staged(const Rows& factor, int matrix, int first, int count, RowRun /*depth*/) {
  return StagedRows(factor.lines(matrix, first, count));
}

template <int kSide, class T>
__device__ auto staged(const ColumnsOf<T>& factor, int matrix, int first, int count, RowRun depth) {
  return StagedColumns<kSide>(factor.values, matrix * factor.height + depth.first, depth.count, first, count);
}

// A wave's part of a tile.
template <int kSide>
class WaveTile {
 public:
  static constexpr int kThreads = 2 * kSide;  // Each has one Patch of each factor.
  static constexpr int kRows = 64;
  static constexpr int kCols = kSide / 2;

  union Shared {
    Panel<kSide> panels[2];
    Sums results[kThreads / kWave][kMfmaLines][kCols / 4];
  };

  __device__ WaveTile(int rows, int cols) : has_work_(first_row() < rows && first_col() < cols) {}

  template <class T, class Left, class Right>
  __device__ __forceinline__ void multiply(Left left, Right right, int steps) {
    auto& panels = shared_memory<Shared>().panels;
    const int whole_steps = min(left.whole_steps(), right.whole_steps());
    pipeline(
        0, steps,
        [&](int step) {
          if (step < whole_steps) {
            left.template fetch<true>(step);
            right.template fetch<true>(step);
          } else {
            left.template fetch<false>(step);
            right.template fetch<false>(step);
          }
        },
        [&] {
          left.put(panels[0]);
          right.put(panels[1]);
        },
        [&](int) {
          if (has_work_) add<T>(panels[0], panels[1]);
        });
  }

  // Calls write(sums, row, rows between them, col) for runs of four columns. They pass through LDS, 16 rows
  // at a time, so that a wave writes whole cache lines.
  template <class Write>
  __device__ __forceinline__ void for_results(Write write) const {
    constexpr int kLanesInRow = kCols / 4;
    constexpr int kRowsAtOnce = kWave / kLanesInRow;
    constexpr int kBatch = 4;
    if (!has_work_) return;
    auto& results = shared_memory<Shared>().results[wave_];
    const auto result = [&](int row, int run) -> Sums& { return results[row][run ^ row % 8]; };
    const int my_row = lane_index() / kLanesInRow;
    const int my_run = lane_index() % kLanesInRow;
#pragma unroll 1
    for (int pass = 0; pass < kRowTiles; ++pass) {
      sync_wave();
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {  // Registers cannot be indexed by `pass`.
        if (i != pass) continue;
#pragma unroll
        for (int j = 0; j < kColTiles; ++j) result(my_line(), j * kQuarters + my_quarter()) = sums_[i][j];
        keep_order();
      }
      sync_wave();
#pragma unroll 1
      for (int row = my_row; row < kMfmaLines; row += kBatch * kRowsAtOnce) {
        Sums mine[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) mine[i] = result(row + i * kRowsAtOnce, my_run);
        write(mine, first_row() + pass * kMfmaLines + row, kRowsAtOnce, first_col() + 4 * my_run);
      }
    }
  }

 private:
  static constexpr int kRowTiles = kRows / kMfmaLines;
  static constexpr int kColTiles = kCols / kMfmaLines;

  __device__ int first_row() const { return wave_ / 2 * kRows; }
  __device__ int first_col() const { return wave_ % 2 * kCols; }

  // The right factor is the instructions' a, so that a lane's four sums are neighbours in a row.
  template <class T>
  __device__ __forceinline__ void add(Panel<kSide>& left, Panel<kSide>& right) {
#pragma unroll
    for (int half = 0; half < kStepHalves; ++half) {
      Chunk rows[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) rows[i] = left.fragment(first_row(), i, half);
#pragma unroll
      for (int j = 0; j < kColTiles; ++j) {
        const Chunk cols = right.fragment(first_col(), j, half);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) sums_[i][j] = multiply_add<T>(cols, rows[i], sums_[i][j]);
      }
    }
  }

  int wave_ = uniform(wave_index());
  bool has_work_;
  Sums sums_[kRowTiles][kColTiles] = {};
};

// The grid's y axis is the output's matrices, each of `rows` rows.
template <int kSide, class Left, class Right>
__global__ void __launch_bounds__(WaveTile<kSide>::kThreads, 2)
    mfma_tiled_gemm(Left left, Right right, RowRuns runs, int64_t rows, const int32_t* depth_offsets,
                    int whole_depth, GemmEpilogue output) {
  using T = typename Left::Element;
  const TilePlace place = my_tile(runs.slots());
  const RowRun run = uniform(runs[place.row]);
  if (run.count == 0) return;
  const int matrix = run.expert + blockIdx.y;
  const RowRun depth = rows_of_expert(depth_offsets, matrix, whole_depth);
  const int first_col = place.col * kSide;
  const int cols = min(kSide, output.cols() - first_col);

  WaveTile<kSide> tile(run.count, cols);
  tile.template multiply<T>(staged<kSide>(left, matrix, run.first, run.count, depth),
                            staged<kSide>(right, matrix, first_col, cols, depth),
                            ceil_div(depth.count, kStepBytes / sizeof(T)));

  const int first_row = blockIdx.y * rows + run.first;
  tile.for_results([&](const auto& sums, int row, int stride, int col) {
    const RowWalk walk{first_row + row, stride, first_row + run.count};
    if (output.is_wide()) return output.write<float>(sums, matrix, walk, first_col + col);
    output.write<std::conditional_t<std::is_same_v<T, F16>, F16, Bf16>>(sums, matrix, walk, first_col + col);
  });
}

template <class Left, class Right>
Kernel bind_gemm(const Device& device, const GemmProblem& product) {
  const int64_t height = product.row_offsets ? 1 : product.matrices;
  const int64_t rows = product.out.rows / height;
  const auto runs = [&](int side) { return RowRunsOf{product.row_offsets, rows, side}; };
  const auto width = [&](int side) { return runs(side).slots() * ceil_div(product.out.cols, side); };
  const auto& [values, lines_are_columns] = product.left;
  const int64_t depth = lines_are_columns ? values.rows / product.matrices : values.cols;

  const auto bind_to = [&]<int kSide>() {
    using Tile = WaveTile<kSide>;
    return bind_kernel("mfma_gemm", device, mfma_tiled_gemm<kSide, Left, Right>,
                       {blocks(width(kSide), height), Tile::kThreads, sizeof(typename Tile::Shared)},
                       left_of(product), right_of(product), runs(kSide), rows, product.depth_offsets, depth,
                       product);
  };
  if constexpr (!std::is_same_v<typename Left::Element, F16>) {  // No model runs in f16.
    if (width(256) * height >= device.multiprocessors) return bind_to.template operator()<256>();
  }
  return bind_to.template operator()<128>();
}

template <class T>
Kernel bind_layouts(const Device& device, const GemmProblem& product) {
  if (product.left.lines_are_columns) return bind_gemm<ColumnsOf<T>, ColumnsOf<T>>(device, product);
  if (product.right.lines_are_columns) return bind_gemm<RowsOf<T>, ColumnsOf<T>>(device, product);
  return bind_gemm<RowsOf<T>, RowsOf<T>>(device, product);
}

}  // namespace

Kernel prepare_tiled_gemm(const Device& device, const GemmProblem& product) {
  const DType dtype = product.right.values.dtype;
  if (dtype != DType::bf16 && dtype != DType::f16)
    return for_encoded_rows(
        product, [&]<class Left, class Right>() { return bind_gemm<Left, Right>(device, product); });
  return dtype == DType::f16 ? bind_layouts<F16>(device, product) : bind_layouts<Bf16>(device, product);
}

}  // namespace tonic::gpu
