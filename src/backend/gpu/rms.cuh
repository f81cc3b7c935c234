#pragma once

// What the RMS norm shares with the norm on queries and keys.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

__device__ __forceinline__ float inverse_rms(float squares, int width, float eps) {
  return rsqrtf(squares / width + eps);
}

// One row's backward rule. With y = x * r * gain and r = inverse_rms(x),
//   d_gain = d_y * x * r        d_x = d_y * gain * r - x * r^3 * mean(d_y * gain * x)
class RmsGradient {
 public:
  // Sums over the row: x^2, and d_y * gain * x.
  using Totals = Floats<2>;

  template <int N>
  __device__ static Totals add(Totals totals, const Floats<N>& d_y, const Floats<N>& x,
                               const Floats<N>& gain) {
    return {add_dot(totals[0], x, x), add_dot(totals[1], d_y * gain, x)};
  }

  __device__ RmsGradient(Totals totals, int width, float eps)
      : r_(inverse_rms(totals[0], width, eps)), pull_(r_ * r_ * r_ * totals[1] / width) {}

  template <int N>
  __device__ Floats<N> d_gain(const Floats<N>& d_y, const Floats<N>& x) const {
    return d_y * x * r_;
  }

  template <int N>
  __device__ Floats<N> d_x(const Floats<N>& d_y, const Floats<N>& x, const Floats<N>& gain) const {
    return d_y * gain * r_ - x * pull_;
  }

 private:
  float r_;
  float pull_;
};

// A gain's gradient is a sum over all rows. Each block of a persistent grid sums the rows that it takes into
// its own row of partials, and add_partials() then adds those up in order, with no atomics.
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

// d_gain += the column sums of partials[count, width], from `first_column` on. The partials start the
// workspace.
Kernel add_partials(const Device& device, int count, int width, int first_column, const Tensor& d_gain);

}  // namespace tonic::gpu
