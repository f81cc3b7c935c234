// Row lookup and its gradient, with a block for each token.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/kernels/kernels.h"

namespace tonic::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    gather(Matrix<T> table, const int32_t* indices, Matrix<T> out) {
  begin_kernel();
  const T* source = table[indices[blockIdx.x]];
  for_my_columns<N>(out.cols, [&](int column) { store(out[blockIdx.x] + column, load<N>(source + column)); });
}

template <class T, class Table>
__global__ void __launch_bounds__(kMaxThreads)
    gather_encoded(Table table, const int32_t* indices, Matrix<T> out) {
  begin_kernel();
  const int row = indices != nullptr ? indices[blockIdx.x] : blockIdx.x;
  for_my_columns<8>(out.cols, [&](int column) {
    const auto octet = table.octet(row, column / 8);
    store(out[blockIdx.x] + column, each<8>([&](int i) { return octet[i]; }));
  });
}

// The tokens of one index form a run in `order`. The block at a run's start sums it, and the others leave.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    gather_grad(Matrix<T> d_out, const int32_t* indices, const int32_t* order, Matrix<float> d_table,
                int frozen_row) {
  begin_kernel();
  const int begin = blockIdx.x;
  const int index = indices[order[begin]];
  if (index == frozen_row || (begin > 0 && indices[order[begin - 1]] == index)) return;

  // Most runs are short, so the search for the end gallops out before it narrows.
  const auto in_run = [&](int place) { return place < d_out.rows && indices[order[place]] == index; };
  int last = begin;
  int step = 1;
  for (; in_run(last + step); step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) last += in_run(last + step) ? step : 0;

  for_my_columns<N>(d_out.cols, [&](int column) {
    Floats<N> sum{};
#pragma unroll 8
    for (int place = begin; place <= last; ++place) sum = sum + load<N>(d_out[order[place]] + column);
    for (int i = 0; i < N; ++i) d_table[index][column + i] += sum[i];
  });
}

}  // namespace

Kernel prepare(const Device& device, const Gather& op) {
  if (op.table.scales) {
    return for_dtype(op.out.dtype, [&]<class T>(T) {
      const Grid grid{blocks(op.out.rows), threads_for(op.out.cols / (op.indices ? 8 : kIntegerChunk))};
      const auto bind = [&](auto kernel) {
        return bind_kernel("gather_encoded", device, kernel, grid, op.table, op.indices, op.out);
      };
      return op.table.encoding == kMxfp4 ? bind(gather_encoded<T, Mxfp4Matrix>)
                                         : bind(gather_encoded<T, IntegerMatrix>);
    });
  }
  return for_packing(op.out.dtype, op.out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("gather", device, gather<T, N>, block_per_row<N>(op.out), op.table, op.indices,
                       op.out);
  });
}

Kernel prepare(const Device& device, const GatherGrad& op) {
  return for_packing(op.d_out.dtype, op.d_out.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("sorted_scatter", device, gather_grad<T, N>, block_per_row<N>(op.d_out), op.d_out,
                       op.indices, op.order, op.d_table, op.frozen_row);
  });
}

}  // namespace tonic::gpu
