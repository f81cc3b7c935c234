// Ops that go element by element. A thread takes one run of N columns.

#include <numeric>

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "backend/gpu/swiglu.cuh"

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

template <class T, int N>
__global__ void add(Matrix<T> a, Matrix<T> b, Matrix<T> out) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    store(out[row] + column, load<N>(a[row] + column) + load<N>(b[row] + column));
  });
}

template <class T, int N>
__global__ void scale(Matrix<T> x, Matrix<T> out, float factor, Matrix<T> weights, const int32_t* offsets,
                      Matrix<T> gates) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    int expert = 0;
    for (int stride = 1 << 15; offsets != nullptr && stride > 0; stride /= 2) {
      if (expert + stride < weights.rows && offsets[expert + stride] <= row) expert += stride;
    }
    Floats<N> y =
        load<N>(x[row] + column) * (weights ? factor * static_cast<float>(*weights[expert]) : factor);
    if (gates)
      y = gates.cols == 1 ? y * sigmoid(load<1>(gates[row]))[0] : y * sigmoid(load<N>(gates[row] + column));
    store(out[row] + column, y);
  });
}

template <class T, int N>
__device__ __forceinline__ void store_through_gates(Matrix<T> d_factors, Matrix<T> gates, int row, int column,
                                                    const Floats<N>& gradient) {
  store(d_factors[row] + column, gates ? gradient * sigmoid_slope(load<N>(gates[row] + column)) : gradient);
}

template <class T, int N>
__global__ void scale_grad(Matrix<T> d_out, Matrix<T> x, Matrix<T> gates, Matrix<T> d_factors) {
  begin_kernel();
  at_my_run<N>(x.cols, [&](int row, int column) {
    store_through_gates(d_factors, gates, row, column,
                        load<N>(d_out[row] + column) * load<N>(x[row] + column));
  });
}

// Where a row has one factor, a block takes the row.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    row_scale_grad(Matrix<T> d_out, Matrix<T> x, Matrix<T> gates, Matrix<T> d_factors) {
  begin_kernel();
  const int row = blockIdx.x;
  float sum = 0;
  for_my_columns<N>(x.cols, [&](int column) {
    sum = add_dot(sum, load<N>(d_out[row] + column), load<N>(x[row] + column));
  });
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) store_through_gates(d_factors, gates, row, 0, Floats<1>{sum});
}

template <class T, int N>
__global__ void splice(Matrix<T> a, Splice::Columns of_a, Matrix<T> b, Splice::Columns of_b, Matrix<T> out) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    const auto from = [&](Matrix<T> x, const Splice::Columns& of) {
      const int source = x ? of.source_of(column) : -1;
      return source >= 0 ? load<N>(x[row] + source) : Floats<N>{};
    };
    store(out[row] + column, from(a, of_a) + from(b, of_b));
  });
}

template <class T>
__global__ void gather_columns(Matrix<T> x, const int32_t* columns, Matrix<T> out) {
  begin_kernel();
  at_my_run<1>(out.cols, [&](int row, int column) {
    const int source = columns[column];
    out[row][column] = source < 0 ? T(-INFINITY) : x[row][source];
  });
}

template <class T, int N>
__global__ void soft_cap(Matrix<T> x, Matrix<T> out, float cap) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    store(out[row] + column, sigmoid(load<N>(x[row] + column), 2 / cap) * (2 * cap) - cap);
  });
}

template <class T, int N>
__global__ void soft_cap_grad(Matrix<T> d_out, Matrix<T> x, Matrix<T> d_x, float cap) {
  begin_kernel();
  at_my_run<N>(x.cols, [&](int row, int column) {
    store(d_x[row] + column,
          load<N>(d_out[row] + column) * 4 * sigmoid_slope(load<N>(x[row] + column) * (2 / cap)));
  });
}

constexpr int kClearedBytes = sizeof(Floats<4>);

// A thread takes one aligned unit of memory, of which the first and the last may lie partly outside x.
__global__ void clear(uint8_t* x, int64_t bytes) {
  begin_kernel();
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(x) % kClearedBytes);
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kClearedBytes - misalignment;
  if (first >= 0 && first + kClearedBytes <= bytes)
    return store(reinterpret_cast<float*>(x + first), Floats<4>{});
  for (int64_t i = first; i < first + kClearedBytes && i < bytes; ++i) {
    if (i >= 0) x[i] = 0;
  }
}

// A row's ups, or their gradients: in a matrix of their own, or after the gates.
template <class T>
__device__ __forceinline__ T* ups_of(Matrix<T> gate_up, Matrix<T> up, int row) {
  return up ? up[row] : gate_up[row] + gate_up.cols / 2;
}

template <class T, int N>
__global__ void swiglu(Matrix<T> gate_up, Matrix<T> up, Matrix<T> out, GluShape shape) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    const Gated<N> x(load<N>(gate_up[row] + column), load<N>(ups_of(gate_up, up, row) + column), shape);
    store(out[row] + column, x.value());
  });
}

template <class T, int N>
__global__ void swiglu_grad(Matrix<T> d_out, Matrix<T> gate_up, Matrix<T> up, Matrix<T> d_gate_up,
                            Matrix<T> d_up, GluShape shape) {
  begin_kernel();
  at_my_run<N>(d_out.cols, [&](int row, int column) {
    const Floats<N> gradient = load<N>(d_out[row] + column);
    const Gated<N> x(load<N>(gate_up[row] + column), load<N>(ups_of(gate_up, up, row) + column), shape);
    store(d_gate_up[row] + column, x.d_gate(gradient));
    store(ups_of(d_gate_up, d_up, row) + column, x.d_up(gradient));
  });
}

// kLinear + `cubics` times kCubic x^2
template <int N>
__device__ __forceinline__ Floats<N> gelu_polynomial(const Floats<N>& x, int cubics) {
  return each<N>([&](int i) {
    return fmaf(static_cast<float>(cubics * Gelu::kCubic) * x[i], x[i], static_cast<float>(Gelu::kLinear));
  });
}

template <class T, int N>
__global__ void gelu(Matrix<T> inputs, Matrix<T> out) {
  begin_kernel();
  at_my_run<N>(out.cols, [&](int row, int column) {
    const Floats<N> x = load<N>(inputs[row] + column);
    store(out[row] + column, x * sigmoid(x * gelu_polynomial(x, 1)));
  });
}

template <class T, int N>
__global__ void gelu_grad(Matrix<T> d_out, Matrix<T> inputs, Matrix<T> d_x) {
  begin_kernel();
  at_my_run<N>(d_x.cols, [&](int row, int column) {
    const Floats<N> x = load<N>(inputs[row] + column);
    const Floats<N> open = sigmoid(x * gelu_polynomial(x, 1));
    const Floats<N> steepness = x * gelu_polynomial(x, 3);
    const Floats<N> slope = each<N>([&](int i) { return open[i] * fmaf(steepness[i], 1 - open[i], 1); });
    store(d_x[row] + column, load<N>(d_out[row] + column) * slope);
  });
}

}  // namespace

Kernel prepare(const Device& device, const Add& op) {
  return for_packing(op.out.dtype, op.out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("add", device, add<T, N>, grid_over<N>(op.out), op.a, op.b, op.out);
  });
}

Kernel prepare(const Device& device, const Scale& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("scale", device, scale<T, N>, grid_over<N>(op.x), op.x, op.out, op.factor, op.weights,
                       op.offsets, op.gates);
  });
}

Kernel prepare(const Device& device, const ScaleGrad& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    const bool by_row = op.d_factors.cols == 1;
    return bind_kernel("scale_grad", device, by_row ? row_scale_grad<T, N> : scale_grad<T, N>,
                       by_row ? block_per_row<N>(op.x) : grid_over<N>(op.x), op.d_out, op.x, op.gates,
                       op.d_factors);
  });
}

Kernel prepare(const Device& device, const Splice& op) {
  int64_t unit = std::gcd(op.out.cols, std::gcd(op.a.cols, op.b.cols));
  for (const Splice::Columns& of : {op.of_a, op.of_b}) {
    for (const int64_t count : {of.width, of.from, of.to, of.from_stride, of.to_stride})
      unit = std::gcd(unit, count);
  }
  return for_packing(op.out.dtype, unit, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("splice", device, splice<T, N>, grid_over<N>(op.out), op.a, op.of_a, op.b, op.of_b,
                       op.out);
  });
}

Kernel prepare(const Device& device, const GatherColumns& op) {
  return for_packing(op.x.dtype, 1, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("gather_columns", device, gather_columns<T>, grid_over<1>(op.out), op.x, op.columns,
                       op.out);
  });
}

Kernel prepare(const Device& device, const SoftCap& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("soft_cap", device, soft_cap<T, N>, grid_over<N>(op.x), op.x, op.out, op.cap);
  });
}

Kernel prepare(const Device& device, const SoftCapGrad& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("soft_cap_grad", device, soft_cap_grad<T, N>, grid_over<N>(op.x), op.d_out, op.x,
                       op.d_x, op.cap);
  });
}

// Not a memset, which ROCm 7.0 replays from a graph with stale bytes left behind (pytorch/pytorch 197017).
Kernel prepare(const Device& device, const Clear& op) {
  const Grid grid{blocks(ceil_div(op.x.bytes() + kClearedBytes - 1, kThreads * kClearedBytes)), kThreads};
  return bind_kernel("clear", device, clear, grid, op.x, op.x.bytes());
}

Kernel prepare(const Device& device, const Glu& op) {
  return for_packing<Dtypes::library>(op.out.dtype, op.out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("swiglu", device, swiglu<T, N>, grid_over<N>(op.out), op.gate_up, op.up, op.out,
                       op.shape);
  });
}

Kernel prepare(const Device& device, const GluGrad& op) {
  return for_packing<Dtypes::library>(op.d_out.dtype, op.d_out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("swiglu_grad", device, swiglu_grad<T, N>, grid_over<N>(op.d_out), op.d_out, op.gate_up,
                       op.up, op.d_gate_up, op.d_up, op.shape);
  });
}

Kernel prepare(const Device& device, const Gelu& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("gelu", device, gelu<T, N>, grid_over<N>(op.x), op.x, op.out);
  });
}

Kernel prepare(const Device& device, const GeluGrad& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("gelu_grad", device, gelu_grad<T, N>, grid_over<N>(op.x), op.d_out, op.x, op.d_x);
  });
}

}  // namespace tonic::gpu
