#include "backend/cpu/packing.h"

#include <cstring>

namespace tonic::cpu {
namespace {

// Where a row's part of its panel's first group is.
template <class T>
T* start_of_row(const Tensor& weight, int64_t row) {
  return weight.data<T>() + row / kPanelWidth * panel_elements<T>(weight.cols) +
         row % kPanelWidth * kGroupDepth<T>;
}

template <class T>
void pack_row(const Tensor& weight, int64_t row, const std::byte* source) {
  constexpr int64_t kDepth = kGroupDepth<T>;
  const int64_t cols = weight.cols;
  T* target = start_of_row<T>(weight, row);
  int64_t col = 0;
  for (; col + kDepth <= cols; col += kDepth) {
    std::memcpy(target + col * kPanelWidth, source + col * sizeof(T), kDepth * sizeof(T));
  }
  if (col < cols) {
    std::memcpy(target + col * kPanelWidth, source + col * sizeof(T), sizeof(T));
    target[col * kPanelWidth + 1] = T{};
  }
}

}  // namespace

int64_t packed_bytes(const Tensor& weight) {
  const int64_t elements =
      visit_dtype(weight.dtype, [&]<class T>(T) { return panel_elements<T>(weight.cols); });
  return checked_product({ceil_div(weight.rows, kPanelWidth), elements, size_of(weight.dtype)});
}

void pack_rows(const Tensor& weight, int64_t first_row, int64_t rows, const std::byte* source, Job& job) {
  // A panel's rows share every cache line, so one task takes them all.
  const int64_t first_panel = first_row / kPanelWidth;
  const int64_t panels = ceil_div(first_row + rows, kPanelWidth) - first_panel;
  job.for_each_row(panels, kPanelWidth * weight.cols, [&](int64_t index, int) {
    const int64_t top = (first_panel + index) * kPanelWidth;
    for (int64_t row = std::max(top, first_row); row < std::min(top + kPanelWidth, first_row + rows); ++row) {
      const std::byte* values = source + (row - first_row) * weight.row_bytes();
      visit_dtype(weight.dtype, [&]<class T>(T) { pack_row<T>(weight, row, values); });
    }
  });
}

void unpack_row(const Tensor& weight, int64_t row, std::byte* target) {
  visit_dtype(weight.dtype, [&]<class T>(T) {
    const T* source = start_of_row<T>(weight, row);
    for (int64_t col = 0; col < weight.cols; ++col) {
      const int64_t within = col % kGroupDepth<T>;
      reinterpret_cast<T*>(target)[col] = source[(col - within) * kPanelWidth + within];
    }
  });
}

}  // namespace tonic::cpu
