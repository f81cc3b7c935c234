#pragma once

// The packed order of a weight, which every instruction set shares.
//
// Each matrix's rows are taken sixteen at a time, as panels. A panel is a run of groups, and a group holds
// one column of the sixteen rows, or for 16-bit types and FP8 two columns with each row's pair side by side:
//
//   [matrices][rows / 16][columns / group columns][16][group columns]
//
// So a product reads a panel from front to back, and each vector that it loads has an output in every lane.
// An odd last column is paired with zero. The rows that fill out a matrix's last panel may hold anything.

#include <type_traits>

#include "backend/cpu/job.h"
#include "ops/tensor.h"

namespace tonic::cpu {

constexpr int64_t kPanelWidth = 16;

// A byte of an MXFP4 weight is already two of its values.
using Fp4Pair = uint8_t;

// How much of a product's depth a group covers, and in how many columns of the tensor.
template <class T>
constexpr int64_t kGroupDepth = sizeof(T) < sizeof(float) ? 2 : 1;

template <class T>
constexpr int64_t kGroupColumns = std::is_same_v<T, Fp4Pair> ? 1 : kGroupDepth<T>;

template <class T>
constexpr int64_t kGroupElements = kPanelWidth * kGroupColumns<T>;

// One matrix of a packed weight, with a panel for a row.
template <class T>
inline __attribute__((always_inline)) View<T> panels_of(const Tensor& weight, int64_t matrix) {
  const View<T> all{weight.data<T>(), kPanelWidth * round_up(weight.cols, kGroupColumns<T>)};
  return all.from(matrix * ceil_div(weight.rows / weight.matrices, kPanelWidth), 0);
}

// The same as 32-bit words, for a tensor whose groups have one for each row.
inline __attribute__((always_inline)) View<const uint32_t> words_of(const Tensor& weight, int64_t matrix) {
  const View<const uint32_t> all{weight.data<uint32_t>(), kPanelWidth * ceil_div(weight.row_bytes(), 4)};
  return all.from(matrix * ceil_div(weight.rows / weight.matrices, kPanelWidth), 0);
}

int64_t packed_bytes(const Tensor& weight);

// Copies row-major data, which need not be aligned, into some rows of a packed weight.
void pack_rows(const Tensor& weight, int64_t first_row, int64_t rows, const std::byte* source, Job& job);

void unpack_row(const Tensor& weight, int64_t row, std::byte* target);

}  // namespace tonic::cpu
