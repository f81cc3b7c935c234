// Ops with no reduction. A thread takes one run of N columns.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {
namespace {

constexpr int kThreads = 256;

template <int N>
Grid grid_over(const Tensor& tensor) {
  return {blocks(tensor.rows * ceil_div(tensor.cols, kThreads * N)), kThreads};
}

// Calls visit(row, column) if this thread of grid_over() has a run.
template <int N, class Visit>
__device__ __forceinline__ void at_my_run(unsigned width, Visit visit) {
  const unsigned blocks_in_row = (width + kThreads * N - 1) / (kThreads * N);
  const unsigned column = (blockIdx.x % blocks_in_row * kThreads + threadIdx.x) * N;
  if (column < width) visit(blockIdx.x / blocks_in_row, column);
}

template <int N>
__device__ __forceinline__ Floats<N> sigmoid(const Floats<N>& x) {
  return each<N>([&](int i) { return __fdividef(1, 1 + __expf(-x[i])); });
}

template <class T, int N>
__global__ void add(Matrix<T> a, Matrix<T> b, Matrix<T> out) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    store(out[row] + column, load<N>(a[row] + column) + load<N>(b[row] + column));
  });
}

template <class T, int N>
__global__ void swiglu(Matrix<T> gate_up, Matrix<T> out) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    const Floats<N> gate = load<N>(gate_up[row] + column);
    store(out[row] + column, gate * sigmoid(gate) * load<N>(gate_up[row] + out.cols + column));
  });
}

template <class T, int N>
__global__ void swiglu_grad(Matrix<T> d_out, Matrix<T> gate_up, Matrix<T> d_gate_up) {
  begin_kernel();
  at_my_run<N>(d_out.cols, [&](int row, int column) {
    const Floats<N> gradient = load<N>(d_out[row] + column);
    const Floats<N> gate = load<N>(gate_up[row] + column);
    const Floats<N> up = load<N>(gate_up[row] + d_out.cols + column);
    const Floats<N> open = sigmoid(gate);
    const Floats<N> slope = each<N>([&](int i) { return open[i] * fmaf(gate[i], 1 - open[i], 1); });
    store(d_gate_up[row] + column, gradient * up * slope);
    store(d_gate_up[row] + d_out.cols + column, gradient * gate * open);
  });
}

}  // namespace

Kernel prepare(const Device& device, const Add& op) {
  return for_packing(op.out.dtype, op.out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind("add", device, add<T, N>, grid_over<N>(op.out), op.a, op.b, op.out);
  });
}

Kernel prepare(const Device& device, const Glu& op) {
  return for_packing(op.out.dtype, op.out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind("swiglu", device, swiglu<T, N>, grid_over<N>(op.out), op.gate_up, op.out);
  });
}

Kernel prepare(const Device& device, const GluGrad& op) {
  return for_packing(op.d_out.dtype, op.d_out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind("swiglu_grad", device, swiglu_grad<T, N>, grid_over<N>(op.d_out), op.d_out, op.gate_up,
                op.d_gate_up);
  });
}

}  // namespace tonic::gpu
