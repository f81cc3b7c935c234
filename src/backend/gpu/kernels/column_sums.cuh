#pragma once

// The gradient of a gain or a bias is a sum over all rows. Blocks sum the rows that they take into rows of
// partials in the workspace, and add_partials() then adds those up in order, with no atomics.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

// One block's partials, where block b takes rows b, b + gridDim.x and so on. A thread visits the same columns
// of every row, so if it holds its runs it holds their sums too.
template <int N, int kRuns>
class ColumnSums {
 public:
  __device__ ColumnSums(float* partials, int width) : partials_(partials + int64_t{width} * blockIdx.x) {}

  __device__ __forceinline__ void add(int64_t row, int run_index, int column, const Floats<N>& x) {
    if constexpr (kRuns > 0) {
      sums_[run_index] = sums_[run_index] + x;
    } else {
      store(partials_ + column, row == blockIdx.x ? x : load<N>(partials_ + column) + x);
    }
  }

  // For each run, after the last row.
  __device__ __forceinline__ void flush(int run_index, int column) const {
    if constexpr (kRuns > 0) store(partials_ + column, sums_[run_index]);
  }

 private:
  float* partials_;
  Floats<N> sums_[kRuns > 0 ? kRuns : 1] = {};
};

// The threads that stay resident on a multiprocessor when each has the registers for that.
constexpr int kSummingThreads = 512;

// A grid for ColumnSums: as many blocks as stay resident, and none without a row.
inline int persistent_blocks(const Device& device, int64_t rows, int threads) {
  return std::min<int64_t>(rows, device.multiprocessors * std::max(kSummingThreads / threads, 1));
}

// Some columns of the partials[rows, width] that start the workspace.
struct Partials {
  int64_t rows;
  int64_t width;
  int64_t first_column = 0;
  int64_t columns = width;

  int64_t bytes() const { return rows * width * size_of(DType::f32); }
};

// Adds the columns' sums to `gradient`. If that is narrower they wrap round it, as heads do that share a
// gain. `next`, which is like it, takes as many columns after those. Either may be absent.
Kernel add_partials(const Device& device, const Partials& partials, const Tensor& gradient,
                    const Tensor& next = {});

}  // namespace tonic::gpu
