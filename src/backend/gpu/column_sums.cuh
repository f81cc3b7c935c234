#pragma once

// The gradient of a gain or a bias is a sum over all rows. Blocks sum the rows that they take into rows of
// partials in the workspace, and add_partials() then adds those up in order, with no atomics.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

// One block's partials, where block b takes rows b, b + gridDim.x and so on.
//
// A thread visits the same columns of every row. Its first run of N stays in registers, and at common widths
// it has no other.
template <int N>
class ColumnSums {
 public:
  __device__ ColumnSums(float* partials, int width, int first_column)
      : partials_(partials + int64_t{width} * blockIdx.x),
        first_column_(first_column < width ? first_column : -1) {}

  __device__ void add(int64_t row, int column, const Floats<N>& x) {
    if (column == first_column_) {
      first_ = first_ + x;
    } else {
      store(partials_ + column, row == blockIdx.x ? x : load<N>(partials_ + column) + x);
    }
  }

  __device__ void flush() const {
    if (first_column_ >= 0) store(partials_ + first_column_, first_);
  }

 private:
  float* partials_;
  int first_column_;
  Floats<N> first_{};
};

// A grid for ColumnSums: as many blocks as stay resident, and none without a row.
inline int persistent_blocks(const Device& device, int64_t rows, int threads) {
  return std::min<int64_t>(rows, device.multiprocessors * (kMaxThreads / threads));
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
// gain.
Kernel add_partials(const Device& device, const Partials& partials, const Tensor& gradient);

}  // namespace tonic::gpu
