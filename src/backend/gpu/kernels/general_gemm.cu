// The GEMMs without tensor cores. A block takes a 64 x 64 tile of the output and a thread 4 x 4 of
// it. Each output walks the inner dimension in order, in one accumulator.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/kernels/orthogonalise.h"

namespace tonic::gpu {
namespace {

constexpr int kSide = 16;  // Threads along each side of a tile.
constexpr int kThreads = kSide * kSide;
constexpr int kEach = 4;
constexpr int kTile = kSide * kEach;
constexpr int kDepth = 32;

// `count` lines of an operand, where at(line, k) is an element. In memory either k or the line is contiguous.
template <class At>
struct Lines {
  int64_t count;
  bool k_is_contiguous;
  At at;

  __device__ void load(float (&panel)[kDepth][kTile + 1], int first_k, int depth) const {
    for (int i = threadIdx.x; i < kTile * kDepth; i += kThreads) {
      const int line = k_is_contiguous ? i / kDepth : i % kTile;
      const int k = k_is_contiguous ? i % kDepth : i / kTile;
      panel[k][line] = line < count && first_k + k < depth ? static_cast<float>(at(line, first_k + k)) : 0;
    }
  }
};

// Calls put(i, j, a's line i . b's line j) over one tile.
template <class Sum = float, class A, class B, class Put>
__device__ void multiply(const Lines<A>& a, const Lines<B>& b, int depth, Put put) {
  __shared__ float a_panel[kDepth][kTile + 1];
  __shared__ float b_panel[kDepth][kTile + 1];
  const int my_i = threadIdx.x / kSide;
  const int my_j = threadIdx.x % kSide;

  Sum sums[kEach][kEach] = {};
  for (int first = 0; first < depth; first += kDepth) {
    __syncthreads();
    a.load(a_panel, first, depth);
    b.load(b_panel, first, depth);
    __syncthreads();
    for (int k = 0; k < kDepth; ++k) {
      for (int i = 0; i < kEach; ++i) {
        for (int j = 0; j < kEach; ++j) {
          sums[i][j] = fma(Sum{a_panel[k][my_i + i * kSide]}, Sum{b_panel[k][my_j + j * kSide]}, sums[i][j]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      if (my_i + i * kSide < a.count && my_j + j * kSide < b.count)
        put(my_i + i * kSide, my_j + j * kSide, sums[i][j]);
    }
  }
}

template <class At>
__device__ Lines<At> lines(int64_t count, bool k_is_contiguous, At at) {
  return {count, k_is_contiguous, at};
}

// Loaders: each gives a weight's value in a row and a column, but for any scale of the whole row.
template <class T>
struct PlainWeight {
  Matrix<T> values;

  explicit PlainWeight(const Tensor& weight) : values(weight) {}
  __device__ T operator()(int64_t row, int col) const { return values[row][col]; }
};

struct GroupedFp8Weight : EncodedMatrix<Fp8, float> {
  using EncodedMatrix::EncodedMatrix;
  __device__ float operator()(int64_t row, int col) const {
    return static_cast<float>(codes[row][col]) * scales[row][col >> group_shift];
  }
};

template <class In, class Weight, class Out>
__global__ void linear(Matrix<In> x, Weight weight, RowRuns runs, LinearEpilogue<Out> finish,
                       Matrix<Out> out) {
  begin_kernel();
  const RowRun run = runs[blockIdx.x % runs.slots()];
  const int64_t first_output = blockIdx.x / runs.slots() * kTile;
  const int64_t first_weight = run.expert * out.cols + first_output;
  if (run.count == 0) return;

  const auto weight_at = [&](int j, int k) { return weight(first_weight + j, k); };
  multiply(lines(run.count, true, [&](int i, int k) { return x[run.first + i][k]; }),
           lines(out.cols - first_output, true, weight_at), x.cols, [&](int i, int j, float sum) {
             out[run.first + i][first_output + j] =
                 static_cast<Out>(finish(sum, run.first + i, first_weight + j));
           });
}

// Under a loss, one term dwarfs a whole vocabulary of others, and a float would lose a little of each.
template <class T>
__global__ void input_grad(Matrix<T> d_out, Matrix<T> weight, Matrix<T> addend, RowRuns runs, Matrix<T> d_x) {
  begin_kernel();
  const RowRun run = runs[blockIdx.x % runs.slots()];
  const int64_t first_input = blockIdx.x / runs.slots() * kTile;
  if (run.count == 0) return;

  multiply<Wider<T>>(
      lines(run.count, true, [&](int i, int k) { return d_out[run.first + i][k]; }),
      lines(d_x.cols - first_input, false,
            [&](int j, int k) { return weight[run.expert * d_out.cols + k][first_input + j]; }),
      d_out.cols, [&](int i, int j, float sum) {
        if (addend) sum += static_cast<float>(addend[run.first + i][first_input + j]);
        d_x[run.first + i][first_input + j] = static_cast<T>(sum);
      });
}

template <class T, class Total>
__global__ void weight_grad(Matrix<T> d_out, Matrix<T> x, const int32_t* offsets, Matrix<Total> d_weight,
                            bool overwrites) {
  begin_kernel();
  const RowRun run = rows_of_expert(offsets, blockIdx.y, x.rows);
  const int64_t input_tiles = ceil_div(x.cols, kTile);
  const int64_t first_output = blockIdx.x / input_tiles * kTile;
  const int64_t first_input = blockIdx.x % input_tiles * kTile;

  multiply(
      lines(d_out.cols - first_output, false,
            [&](int i, int k) { return d_out[run.first + k][first_output + i]; }),
      lines(x.cols - first_input, false, [&](int j, int k) { return x[run.first + k][first_input + j]; }),
      run.count, [&](int i, int j, float sum) {
        Total& total = d_weight[run.expert * d_out.cols + first_output + i][first_input + j];
        total = static_cast<Total>(overwrites ? sum : static_cast<float>(total) + sum);
      });
}

template <class T>
__global__ void batched_gemm(Matrix<T> a, bool transpose_a, Matrix<T> b, bool transpose_b, float scale,
                             Matrix<T> addend, float addend_scale, Matrix<T> out) {
  begin_kernel();
  const int64_t tiles_in_row = ceil_div(out.cols, kTile);
  const int64_t first_row = blockIdx.x / tiles_in_row * kTile;
  const int64_t first_column = blockIdx.x % tiles_in_row * kTile;
  const int64_t rows = out.rows / gridDim.y;
  const auto lines_of = [](Matrix<T> stack, bool are_rows, int64_t first, int64_t end) {
    const T* matrix = stack[stack.rows / gridDim.y * blockIdx.y];
    return lines(end - first, are_rows, [=](int line, int k) {
      return matrix[are_rows ? (first + line) * stack.cols + k : k * stack.cols + first + line];
    });
  };
  multiply(lines_of(a, !transpose_a, first_row, rows), lines_of(b, transpose_b, first_column, out.cols),
           transpose_a ? a.rows / gridDim.y : a.cols, [&](int i, int j, float sum) {
             const int64_t row = blockIdx.y * rows + first_row + i;
             const float added =
                 addend ? static_cast<float>(addend[row][first_column + j]) * addend_scale : 0;
             out[row][first_column + j] = static_cast<T>(fmaf(sum, scale, added));
           });
}

Grid grid_for(const RowRunsOf& runs, int64_t cols) {
  return {blocks(runs.slots() * ceil_div(cols, kTile)), kThreads};
}

}  // namespace

Kernel prepare(const Device& device, const Linear& op) {
  const RowRunsOf runs{op.offsets, op.out.rows, kTile};
  const auto bind_to_op = [&](auto kernel) {
    return bind_kernel("general_gemm", device, kernel, grid_for(runs, op.out.cols), op.x, op.weight, runs, op,
                       op.out);
  };
  return for_dtype<Dtypes::library>(op.out.dtype, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, F16>) {
      const auto bind_fp8 = [&]<class Weight>() {
        return op.x.scales ? bind_to_op(linear<Fp8, Weight, T>) : bind_to_op(linear<T, Weight, T>);
      };
      if (op.weight.encoding.is_integer()) return bind_to_op(linear<T, IntegerMatrix, T>);
      if (op.weight.encoding == kMxfp4) return bind_to_op(linear<T, Mxfp4Matrix, T>);
      if (op.weight.group_scales()) return bind_fp8.template operator()<GroupedFp8Weight>();
      if (op.weight.scales) return bind_fp8.template operator()<PlainWeight<Fp8>>();
    }
    return bind_to_op(linear<T, PlainWeight<T>, T>);
  });
}

Kernel prepare(const Device& device, const LinearInputGrad& op) {
  const RowRunsOf runs{op.offsets, op.d_x.rows, kTile};
  return for_dtype<Dtypes::library>(op.d_x.dtype, [&]<class T>(T) {
    return bind_kernel("general_gemm", device, input_grad<T>, grid_for(runs, op.d_x.cols), op.d_out,
                       op.weight, op.addend, runs, op.d_x);
  });
}

Kernel prepare(const Device& device, const LinearWeightGrad& op) {
  const int64_t tiles = ceil_div(op.d_out.cols, kTile) * ceil_div(op.x.cols, kTile);
  return for_dtype<Dtypes::library>(op.x.dtype, [&]<class T>(T) {
    const auto bind_to_op = [&](auto kernel) {
      return bind_kernel("general_gemm", device, kernel,
                         {blocks(tiles, op.d_weight.rows / op.d_out.cols), kThreads}, op.d_out, op.x,
                         op.offsets, op.d_weight, op.overwrites);
    };
    return op.d_weight.dtype == DType::f32 ? bind_to_op(weight_grad<T, float>)
                                           : bind_to_op(weight_grad<T, T>);
  });
}

Kernel prepare(const Device& device, const BatchedGemm& product) {
  const Tensor& out = product.out;
  const int64_t tiles = ceil_div(out.rows / product.matrices, kTile) * ceil_div(out.cols, kTile);
  return for_dtype(out.dtype, [&]<class T>(T) {
    return bind_kernel("general_gemm", device, batched_gemm<T>, {blocks(tiles, product.matrices), kThreads},
                       product.a, product.transpose_a, product.b, product.transpose_b, product.scale,
                       product.addend, product.addend_scale, out);
  });
}

}  // namespace tonic::gpu
