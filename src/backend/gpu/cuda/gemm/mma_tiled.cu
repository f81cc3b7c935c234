// A GEMM of many tokens on mma.sync, for what cuBLASLt cannot do: experts and their gradients above all.
//
// A block takes a 128 x 128 tile of the result, and each of its four warps a quarter. Both factors stream
// through shared memory with cp.async. Each output walks the inner dimension in order, in one accumulator,
// and so has the bits of streaming.cuh. FP8 factors are first widened to bf16, which is exact.

#include "backend/gpu/cuda/gemm/kernels.h"
#include "backend/gpu/cuda/ptx/mma.cuh"
#include "backend/gpu/cuda/ptx/widen.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/steps.h"

namespace tonic::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kTile = 128;
constexpr int kWarpTile = kTile / 2;
constexpr int kDepth = 32;
constexpr int kStages = 3;  // Two blocks then fit on any SM.

// A block's part of a factor: up to kTile lines, from their first element on.
template <bool kLinesAreColumns>
struct Panel {
  using Stage =
      std::conditional_t<kLinesAreColumns, SharedTile<Bf16, kDepth, kTile>, SharedTile<Bf16, kTile, kDepth>>;

  const Bf16* first;
  int64_t stride;
  int lines;

  __device__ Panel(const Matrix<Bf16>& factor, int64_t first_row, int first_line, int end_line)
      : first(factor[first_row] + first_line * (kLinesAreColumns ? 1 : factor.cols)),
        stride(factor.cols),
        lines(end_line - first_line) {}

  __device__ __forceinline__ void start_copy(Stage& stage, int done, int depth) const {
    const int mine = Stage::template my_first_row<kWarps>();
    const Bf16* source = first + (kLinesAreColumns ? (done + mine) * stride : mine * stride + done);
    stage.template start_copy<kWarps>((kLinesAreColumns ? depth - done : lines) - mine,
                                      kLinesAreColumns ? lines : depth - done, source, stride);
  }

  __device__ static auto lines_from(Stage& stage, int line) {
    return kLinesAreColumns ? stage.from(0, line) : stage.from(line);
  }
};

template <class Out>
struct Operands {
  Matrix<Bf16> left;
  Matrix<Bf16> right;
  Matrix<Out> out;
  int matrices;
  const int32_t* depth_offsets;
  float scale;
  const float* col_scale;  // One for all, as FP8 training has.
  const float* row_scale;
  const Out* bias;
  Matrix<Out> addend;
  float addend_scale;

  explicit Operands(const GemmProblem& problem)
      : left(problem.left.values),
        right(problem.right.values),
        out(problem.out),
        matrices(problem.matrices),
        depth_offsets(problem.depth_offsets.data<int32_t>()),
        scale(problem.scale),
        col_scale(problem.col_scales.data<float>()),
        row_scale(problem.row_scales.data<float>()),
        bias(problem.bias.data<Out>()),
        addend(problem.addend),
        addend_scale(problem.addend_scale) {}
};

// Writes a warp's sums, of which the first `rows` rows exist.
template <class Out, class Sums>
__device__ __forceinline__ void store_sums(const Operands<Out>& op, const Sums& sums, int matrix,
                                           int64_t first_row, int rows, int first_col) {
  const float factor = op.col_scale == nullptr ? op.scale : op.scale * *op.col_scale * *op.row_scale;
  const auto store_run = [&]<int N>(Floats<N> y, int64_t row, int col) {
    y = y * factor;
    if (op.bias != nullptr) y = y + load<N>(op.bias + matrix * op.out.cols + col);
    if (op.addend) y = y + load<N>(op.addend[row] + col) * op.addend_scale;
    store(op.out[row] + col, y);
  };
#pragma unroll
  for (int i = 0; i < Sums::kMyRows; ++i) {
#pragma unroll
    for (int j = 0; j < Sums::kMyCols; j += 2) {
      const int col = first_col + Sums::col(j);
      if (Sums::row(i) >= rows || col >= op.out.cols) continue;
      const int64_t row = first_row + Sums::row(i);
      if (op.out.cols % 2 == 0) {
        store_run(Floats<2>{sums.values[i][j], sums.values[i][j + 1]}, row, col);
      } else {
        store_run(Floats<1>{sums.values[i][j]}, row, col);
        if (col + 1 < op.out.cols) store_run(Floats<1>{sums.values[i][j + 1]}, row, col + 1);
      }
    }
  }
}

// `runs` are those of one matrix of the result, or of all the experts' rows. The grid's y axis has the
// matrices.
template <bool kLeftColumns, bool kRightColumns, class Out>
__global__ void __launch_bounds__(kWarps* kWave)
    mma_gemm(const __grid_constant__ Operands<Out> op, RowRuns runs) {
  struct Stage {
    typename Panel<kLeftColumns>::Stage left;
    typename Panel<kRightColumns>::Stage right;
  };
  auto& stages = shared_memory<Stage[kStages]>();
  begin_kernel();

  // Blocks that run together take a band of rows, so that both factors stay in the L2 cache.
  constexpr int kBand = 8;
  const int across = gridDim.x / runs.slots();
  const int first_slot = blockIdx.x / (kBand * across) * kBand;
  const int height = min(kBand, runs.slots() - first_slot);
  const int in_band = blockIdx.x - first_slot * across;
  const RowRun run = runs[first_slot + in_band % height];
  const int first_col = in_band / height * kTile;
  if (run.count == 0) return;

  const int matrix = runs.routed() ? run.expert : blockIdx.y;
  const RowRun routed = op.depth_offsets != nullptr ? rows_of_expert(op.depth_offsets, matrix, 0) : RowRun{};
  const auto first_row_of = [&](const Matrix<Bf16>& factor, int index) {
    return op.depth_offsets != nullptr ? routed.first : factor.rows / op.matrices * index;
  };
  const int depth = op.depth_offsets != nullptr ? routed.count
                    : kLeftColumns              ? op.left.rows / op.matrices
                                                : op.left.cols;
  const Panel<kLeftColumns> left(op.left, first_row_of(op.left, blockIdx.y), run.first,
                                 run.first + run.count);
  const Panel<kRightColumns> right(op.right, first_row_of(op.right, matrix), first_col, op.out.cols);

  const int my_row = wave_index() / 2 * kWarpTile;
  const int my_col = wave_index() % 2 * kWarpTile;
  WarpTile<kWarpTile, kWarpTile> sums{};
  pipeline<kStages>(
      0, ceil_div(depth, kDepth),
      [&](int step, int stage) {
        left.start_copy(stages[stage].left, step * kDepth, depth);
        right.start_copy(stages[stage].right, step * kDepth, depth);
      },
      [&](int, int stage) {
        if (my_row >= run.count) return;
        add_products<Bf16, kDepth, kRightColumns>(
            sums, left_in_shared<kLeftColumns>(left.lines_from(stages[stage].left, my_row)),
            right.lines_from(stages[stage].right, my_col));
      });
  store_sums(op, sums, matrix, op.out.rows / op.matrices * blockIdx.y + run.first + my_row,
             run.count - my_row, first_col + my_col);
}

__global__ void widen_codes(const uint32_t* codes, uint2* values, int64_t count) {
  begin_kernel();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) values[index] = {widen_fp8<0, 1>(codes[index]), widen_fp8<2, 3>(codes[index])};
}

Tensor widened(Steps& steps, const Device& device, const Tensor& factor) {
  if (factor.dtype != DType::fp8) return factor;
  constexpr int kThreads = 256;
  const Tensor values = steps.scratch(DType::bf16, factor.rows, factor.cols);
  const int64_t words = factor.count() / 4;
  steps.add(bind_kernel("widen_codes", device, widen_codes, {blocks(ceil_div(words, kThreads)), kThreads},
                        factor, values, words));
  return values;
}

template <bool kLeftColumns, bool kRightColumns, class Out>
Kernel bind_gemm(const Device& device, const GemmProblem& problem) {
  const int64_t stacked = problem.row_offsets ? 1 : problem.matrices;
  const RowRunsOf runs{problem.row_offsets, problem.out.rows / stacked, kTile};
  const Grid grid{blocks(runs.slots() * ceil_div(problem.out.cols, kTile), stacked), kWarps * kWave,
                  kStages * 2 * sizeof(SharedTile<Bf16, kTile, kDepth>)};
  return bind_kernel("mma_tiled", device, mma_gemm<kLeftColumns, kRightColumns, Out>, grid, problem, runs);
}

}  // namespace

bool fits_mma_gemm(const GemmProblem& problem) {
  const Tensor& left = problem.left.values;
  const Tensor& right = problem.right.values;
  return (left.dtype == DType::bf16 || (left.dtype == DType::fp8 && problem.col_scales.count() == 1)) &&
         right.dtype == left.dtype && left.row_bytes() % 16 == 0 && right.row_bytes() % 16 == 0;
}

Kernel prepare_mma_gemm(const Device& device, const GemmProblem& given) {
  Steps steps;
  GemmProblem problem = given;
  for (GemmProblem::Factor* factor : {&problem.left, &problem.right})
    factor->values = widened(steps, device, factor->values);
  steps.add(for_dtype(problem.out.dtype, [&]<class Out>(Out) {
    if (problem.left.lines_are_columns) return bind_gemm<true, true, Out>(device, problem);
    if (!problem.right.lines_are_columns) return bind_gemm<false, false, Out>(device, problem);
    return bind_gemm<false, true, Bf16>(device, problem);  // An input's gradient is never wide.
  }));
  return steps.kernel();
}

}  // namespace tonic::gpu
