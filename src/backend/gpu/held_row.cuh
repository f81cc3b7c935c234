#pragma once

// For kernels that pass over a row more than once, with reductions in between. A block takes the row, and
// each of its threads holds kRuns runs of N elements in registers. Rows too wide or too odd for that have
// kRuns zero, and are read again on each pass.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

template <class T, int N, int kRuns>
struct Holding {};

// Calls build(Holding<T, N, kRuns>, threads). The choice depends on the widths alone. Runs must not straddle
// a multiple of `unit`.
template <int kRuns, int kMostThreads, class Build>
Kernel for_holding(DType dtype, int64_t width, int64_t unit, const Build& build) {
  return for_dtype(dtype, [&]<class T>(T) {
    constexpr int N = 16 / sizeof(T);
    if (unit % N == 0 && width <= kMostThreads * kRuns * N)
      return build(Holding<T, N, kRuns>{}, threads_for(ceil_div(width, kRuns * N)));
    return build(Holding<T, 1, 0>{}, std::min(threads_for(width), kMostThreads));
  });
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
