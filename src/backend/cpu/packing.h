#pragma once

// The packed order of a weight, which every instruction set shares.
//
// Rows are taken sixteen at a time, as panels. A panel is a run of groups, and a group holds one column of
// the sixteen rows, or for bf16 and FP8 two columns with each row's pair side by side:
//
//   [rows / 16][columns / group depth][16][group depth]
//
// So a product reads a panel from front to back, and each vector that it loads has an output in every lane.
// An odd last column is paired with zero. The rows that fill out the last panel may hold anything.

#include "backend/cpu/job.h"
#include "ops/tensor.h"

namespace tonic::cpu {

constexpr int64_t kPanelWidth = 16;

template <class T>
constexpr int64_t kGroupDepth = sizeof(T) < sizeof(float) ? 2 : 1;

template <class T>
constexpr int64_t panel_elements(int64_t cols) {
  return kPanelWidth * round_up(cols, kGroupDepth<T>);
}

int64_t packed_bytes(const Tensor& weight);

// Copies row-major data, which need not be aligned, into some rows of a packed weight.
void pack_rows(const Tensor& weight, int64_t first_row, int64_t rows, const std::byte* source, Job& job);

void unpack_row(const Tensor& weight, int64_t row, std::byte* target);

}  // namespace tonic::cpu
