#include "backend/cpu/packing.h"

#include <cstring>

namespace tonic::cpu {
namespace {

// Where a row's part of its panel's first group is.
template <class T>
T* start_of_row(const Tensor& weight, int64_t row) {
  const int64_t height = weight.rows / weight.matrices;
  const int64_t within = row % height;
  return panels_of<T>(weight, row / height)[within / kPanelWidth] + within % kPanelWidth * kGroupColumns<T>;
}

template <class T>
void pack_row(const Tensor& weight, int64_t row, const std::byte* source) {
  constexpr int64_t kColumns = kGroupColumns<T>;
  const int64_t cols = weight.cols;
  T* target = start_of_row<T>(weight, row);
  int64_t col = 0;
  for (; col + kColumns <= cols; col += kColumns) {
    std::memcpy(target + col * kPanelWidth, source + col * sizeof(T), kColumns * sizeof(T));
  }
  if (col < cols) {
    std::memcpy(target + col * kPanelWidth, source + col * sizeof(T), sizeof(T));
    target[col * kPanelWidth + 1] = T{};
  }
}

}  // namespace

int64_t packed_bytes(const Tensor& weight) {
  const int64_t group_columns = visit_dtype(weight.dtype, []<class T>(T) { return kGroupColumns<T>; });
  return checked_product({weight.matrices, round_up(weight.rows / weight.matrices, kPanelWidth),
                          round_up(weight.cols, group_columns), size_of(weight.dtype)});
}

// A panel's rows share every cache line, so a task takes as many.
void pack_rows(const Tensor& weight, int64_t first_row, int64_t rows, const std::byte* source, Job& job) {
  job.for_each_row(ceil_div(rows, kPanelWidth), kPanelWidth * weight.cols, [&](int64_t index, int) {
    for (int64_t row = index * kPanelWidth; row < std::min(rows, (index + 1) * kPanelWidth); ++row) {
      const std::byte* values = source + row * weight.row_bytes();
      visit_dtype(weight.dtype, [&]<class T>(T) { pack_row<T>(weight, first_row + row, values); });
    }
  });
}

void unpack_row(const Tensor& weight, int64_t row, std::byte* target) {
  visit_dtype(weight.dtype, [&]<class T>(T) {
    const T* source = start_of_row<T>(weight, row);
    for (int64_t col = 0; col < weight.cols; ++col) {
      const int64_t within = col % kGroupColumns<T>;
      reinterpret_cast<T*>(target)[col] = source[(col - within) * kPanelWidth + within];
    }
  });
}

}  // namespace tonic::cpu
