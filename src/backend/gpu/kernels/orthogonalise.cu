// Muon's Newton-Schulz iteration: two passes that normalise each matrix, then three products an iteration,
// each over the whole stack. The Gram matrix is taken across the shorter side, which gives the same result
// for less work.
//
// Block (x, y) takes every gridDim.x-th run of matrix y. A norm is summed along each thread's elements, up
// block_reduce's tree, and then over the blocks in the same way.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/kernels/orthogonalise.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "backend/gpu/steps.h"

namespace tonic::gpu {
namespace {

constexpr int kThreads = 256;

// Calls visit(column) for this thread's runs, where a row is a whole matrix.
template <int N, class Visit>
__device__ __forceinline__ void for_my_share(int64_t width, Visit visit) {
#pragma unroll 4
  for (int64_t at = (blockIdx.x * kThreads + threadIdx.x) * N; at < width; at += gridDim.x * kThreads * N)
    visit(at);
}

template <class T, int N>
__global__ void sum_matrix_squares(Matrix<T> x, Matrix<float> partials) {
  begin_kernel();
  float sum = 0;
  for_my_share<N>(x.cols, [&](int64_t at) {
    const Floats<N> values = load<N>(x[blockIdx.y] + at);
    sum = add_dot(sum, values, values);
  });
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) partials[blockIdx.y][blockIdx.x] = sum;
}

template <class T, int N>
__global__ void normalise_matrices(Matrix<T> x, Matrix<float> partials, Matrix<T> out) {
  begin_kernel();
  float sum = 0;
  for_my_columns<1>(partials.cols, [&](int i) { sum += partials[blockIdx.y][i]; });
  const float shrink = 1 / fmaxf(sqrtf(block_reduce(sum, Sum{})), Orthogonalise::kMinNorm);
  for_my_share<N>(x.cols,
                  [&](int64_t at) { store(out[blockIdx.y] + at, load<N>(x[blockIdx.y] + at) * shrink); });
}

void add_normalising(Steps& steps, const Device& device, const Orthogonalise& op, const Tensor& out) {
  const int64_t elements = op.x.count() / op.matrices;
  const int64_t shares =
      std::min(ceil_div(8 * device.multiprocessors, op.matrices), ceil_div(elements, 4096));
  const Grid grid{blocks(shares, op.matrices), kThreads};
  const Tensor x = op.x.view(0, op.matrices, elements);
  const Tensor partials = steps.scratch(DType::f32, op.matrices, shares);
  steps.add(for_packing(x.dtype, elements, [&]<class T, int N>(Packing<T, N>) {
    return in_turn(0, {bind_kernel("sum_squares", device, sum_matrix_squares<T, N>, grid, x, partials),
                       bind_kernel("normalise", device, normalise_matrices<T, N>, grid, x, partials,
                                   out.view(0, op.matrices, elements))});
  }));
}

}  // namespace

Kernel prepare(const Device& device, const Orthogonalise& op,
               const std::function<Kernel(const BatchedGemm&)>& multiply) {
  const int64_t side = std::min(op.rows(), op.x.cols);
  const bool is_wide = op.rows() == side;
  Steps steps;
  const Tensor gram = steps.scratch(op.x.dtype, op.matrices * side, side);
  const Tensor polynomial = steps.scratch(op.x.dtype, op.matrices * side, side);

  static_assert(Orthogonalise::kIterations % 2 == 1, "the last iteration must end in op.x");
  Tensor x = steps.scratch(op.x.dtype, op.x.rows, op.x.cols);
  Tensor next = op.x;
  add_normalising(steps, device, op, x);
  for (int i = 0; i < Orthogonalise::kIterations; ++i) {
    // The square matrices are symmetric, so they are read along their rows wherever they stand.
    steps.add(multiply({x, !is_wide, x, is_wide, gram, op.matrices}));
    steps.add(multiply({gram, false, gram, true, polynomial, op.matrices, Orthogonalise::kQuintic, gram,
                        Orthogonalise::kCubic}));
    steps.add(multiply({is_wide ? polynomial : x, false, is_wide ? x : polynomial, !is_wide, next,
                        op.matrices, 1, x, Orthogonalise::kLinear}));
    std::swap(x, next);
  }
  return steps.kernel();
}

Kernel prepare(const Device& device, const Orthogonalise& op) {
  return prepare(device, op, [&](const BatchedGemm& product) { return prepare(device, product); });
}

}  // namespace tonic::gpu
