#pragma once

// For kernels that pass over a row more than once, with reductions in between. A block takes the row, and
// each of its threads holds kRuns runs of N elements in registers. Rows too wide or too odd for that have
// kRuns zero, and are read again on each pass.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

template <class T, int N, int kRuns>
struct Holding {};

// Calls build(Holding<T, N, kRuns>, threads), by the widths alone. No run may straddle a multiple of `unit`.
template <int kRuns, int kMostThreads, class Build>
Kernel for_holding(DType dtype, int64_t width, int64_t unit, const Build& build) {
  return for_dtype(dtype, [&]<class T>(T) {
    constexpr int N = 16 / sizeof(T);
    if (unit % N == 0 && width <= kMostThreads * kRuns * N)
      return build(Holding<T, N, kRuns>{}, threads_for(ceil_div(width, kRuns * N)));
    return build(Holding<T, 1, 0>{}, std::min(threads_for(width), kMostThreads));
  });
}

// The same for whole rows, with a form in between: a row that is only too wide still moves 16 bytes at once.
template <int kRuns, class Build>
Kernel for_row_holding(const Tensor& rows, const Build& build) {
  return for_packing<Dtypes::library>(rows.dtype, rows.cols, [&]<class T, int N>(Packing<T, N>) {
    if constexpr (N > 1) {
      if (const int64_t threads = ceil_div(rows.cols, kRuns * N); threads <= kMaxThreads)
        return build(Holding<T, N, kRuns>{}, threads_for(threads));
    }
    return build(Holding<T, N, 0>{}, threads_for(ceil_div(rows.cols, kRuns * N)));
  });
}

// While a block reduces a row it has no loads in flight. So it first asks the L2 cache for a later row, which
// some block will soon want. This is how many rows later: from further ahead, some are evicted unread.
inline int64_t rows_ahead(const Tensor& rows) {
  return std::min<int64_t>(ceil_div(4 << 20, rows.row_bytes()), 512);
}

// Blocks of a single wave would finish faster than the GPU can start them, so each takes two rows.
inline Grid grid_of_rows(const Tensor& rows, int threads) {
  return {blocks(threads == kWave && rows.rows > 8192 ? rows.rows / 2 : rows.rows), threads};
}

// Only for rows that are held: the cache has enough to do with those that are read again.
template <int kRuns, class T, class... More>
__device__ __forceinline__ void prefetch_rows(int64_t row, int width, int first, Matrix<T> matrix,
                                              More... more) {
  if (kRuns == 0 || threadIdx.x != 0 || row >= matrix.rows) return;
  prefetch(matrix[row] + first, width * sizeof(T));
  ((more ? prefetch(more[row] + first, width * sizeof(T)) : void()), ...);
}

struct Run {
  int index;  // Among this thread's.
  int column;
};

template <int N, int kRuns, class Visit>
__device__ __forceinline__ void for_my_runs(int width, Visit visit) {
  if constexpr (kRuns == 0) {
    for_my_columns<N>(width, [&](int column) { visit(Run{0, column}); });
  } else {
#pragma unroll
    for (int index = 0; index < kRuns; ++index) {
      if (const int column = (index * blockDim.x + threadIdx.x) * N; column < width)
        visit(Run{index, column});
    }
  }
}

// A function that gives produce(run) for each of this thread's runs. If the runs are held, they are all
// produced here, which puts their loads in flight together.
template <int N, int kRuns, class Produce>
__device__ __forceinline__ auto hold(int width, Produce produce) {
  if constexpr (kRuns == 0) {
    return produce;
  } else {
    decltype(produce(Run{})) held[kRuns] = {};
    for_my_runs<N, kRuns>(width, [&](Run run) { held[run.index] = produce(run); });
    return [held](Run run) { return held[run.index]; };
  }
}

// Holds a row as it is stored, and gives its runs as Floats. An absent row gives zeros.
template <int N, int kRuns, class T>
__device__ __forceinline__ auto hold_row(Matrix<T> matrix, int64_t row, int width) {
  const auto stored = hold<N, kRuns>(width, [=](Run run) {
    return matrix ? *reinterpret_cast<const Stored<T, N>*>(matrix[row] + run.column) : Stored<T, N>{};
  });
  return [stored](Run run) { return stored(run).widened(); };
}

}  // namespace tonic::gpu
