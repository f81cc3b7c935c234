#pragma once

#include "backend/gpu/floats.cuh"
#include "backend/gpu/hip/mfma.cuh"
#include "backend/gpu/hip/mfma_kernels.h"

namespace tonic::gpu {

// Rows first, first + stride and so on, of which those before `end` exist.
struct RowWalk {
  int first;
  int stride;
  int end;
};

// What a GemmProblem does with its sums.
class GemmEpilogue {
 public:
  // FP8 factors hold halves of their values.
  explicit GemmEpilogue(const GemmProblem& product)
      : out_(product.out.data()),
        bias_(product.bias.data()),
        addend_(product.addend.data()),
        col_scales_(product.col_scales.data<float>()),
        row_scales_(product.row_scales.data<float>()),
        last_col_scale_(product.col_scales.rows - 1),
        last_row_scale_(product.row_scales.rows - 1),
        cols_(product.out.cols),
        scale_(product.scale * (product.left.values.dtype == DType::fp8 ? 4 : 1)),
        addend_scale_(product.addend_scale),
        is_wide_(product.out.dtype == DType::f32) {}

  __device__ int cols() const { return cols_; }
  __device__ bool is_wide() const { return is_wide_; }

  // Four columns of some rows. All the loads come before any store, and so are in flight together.
  template <class T, int kRows>
  __device__ __forceinline__ void write(const Sums (&sums)[kRows], int matrix, RowWalk rows,
                                        int first_col) const {
    const auto row = [&](int i) { return min(rows.first + i * rows.stride, rows.end - 1); };
    const auto col = [&](int j) { return min(first_col + j, cols_ - 1); };
    Floats<4> values[kRows];
    const auto for_rows = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) visit(i, values[i]);
    };

    for_rows([&](int i, Floats<4>& x) { x = each<4>([&](int j) { return sums[i][j] * scale_; }); });
    if (col_scales_ != nullptr) {
      const auto scales =
          each<4>([&](int j) { return col_scales_[min(matrix * cols_ + col(j), last_col_scale_)]; });
      for_rows([&](int i, Floats<4>& x) { x = x * scales * row_scales_[min(row(i), last_row_scale_)]; });
    }
    if (bias_ != nullptr) {
      const auto biases =
          each<4>([&](int j) { return static_cast<float>(row_of<T>(bias_, matrix)[col(j)]); });
      for_rows([&](int, Floats<4>& x) { x = x + biases; });
    }
    if (first_col + 4 <= cols_) {
      if (addend_ != nullptr) {
        for_rows([&](int i, Floats<4>& x) {
          x = x +
              load_unaligned<Stored<T, 4>>(row_of<T>(addend_, row(i)) + first_col).widened() * addend_scale_;
        });
      }
      for_rows([&](int i, const Floats<4>& x) {
        if (rows.first + i * rows.stride < rows.end)
          store_unaligned(row_of<T>(out_, row(i)) + first_col, Stored<T, 4>(x));
      });
      return;
    }

    // The last columns of a width that is no multiple of four.
#pragma unroll 1
    for (int j = 0; first_col + j < cols_; ++j) {
      for_rows([&](int i, Floats<4>& x) {
        if (rows.first + i * rows.stride >= rows.end) return;
        if (addend_ != nullptr)
          x[0] += static_cast<float>(row_of<T>(addend_, row(i))[col(j)]) * addend_scale_;
        row_of<T>(out_, row(i))[col(j)] = static_cast<T>(x[0]);
        x = {x[1], x[2]};
      });
    }
  }

 private:
  template <class T>
  __device__ T* row_of(std::byte* matrix, int row) const {
    return reinterpret_cast<T*>(matrix) + int64_t{row} * cols_;
  }

  std::byte* out_;
  std::byte* bias_;
  std::byte* addend_;
  const float* col_scales_;
  const float* row_scales_;
  int last_col_scale_;
  int last_row_scale_;
  int cols_;
  float scale_;
  float addend_scale_;
  bool is_wide_;
};

}  // namespace tonic::gpu
