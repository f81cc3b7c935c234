#pragma once

// Weights move between files and devices a block of rows at a time, so that no copy of a model is ever whole
// in host memory.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/sizes.h"

namespace tonic {

// Gives some rows of a parameter, which is known by its place in the spec's ParameterTable, or with LoRA
// among the trained_tensors().
using RowReader = std::function<void(int parameter, int64_t first_row, int64_t rows, float* values)>;

// Calls visit(first_row, rows, buffer) over a matrix, with a buffer that has room for that many rows of
// floats. Each block but the last has a multiple of `band` rows.
template <class Visit>
void for_each_row_block(int64_t rows, int64_t cols, const Visit& visit, int64_t band = 1) {
  constexpr int64_t kBlockElements = 1 << 20;
  const int64_t block_rows = std::min(rows, round_up(ceil_div(kBlockElements, cols), band));
  std::vector<float> buffer(block_rows * cols);
  for (int64_t first = 0; first < rows; first += block_rows) {
    visit(first, std::min(block_rows, rows - first), buffer.data());
  }
}

}  // namespace tonic
