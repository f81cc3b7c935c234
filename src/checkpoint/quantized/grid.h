#pragma once

// What passes between a file format and the quantizer: the values that the format can store, and a matrix
// that has been rounded to them.

#include <functional>
#include <vector>

#include "checkpoint/stored_part.h"
#include "core/dtype.h"

namespace tonic {

// A row is cut into blocks, and a block into groups. A weight is
//
//   (code - zero) x scale - minimum
//
// where a group's scale and minimum are each a small integer, its multiple, times a float of the block's.
struct Grid {
  int bits;
  int64_t group_cols;
  int64_t block_cols = group_cols;
  int most_multiple = 1;      // With one group in a block, both multiples are one.
  bool has_minimums = false;  // Then no scale or minimum is negative.
  DType factor_type = DType::f16;

  int top_code() const { return (1 << bits) - 1; }
  int zero() const { return has_minimums ? 0 : 1 << (bits - 1); }
};

// Each list runs through the whole matrix, a row after another.
struct GridMatrix {
  struct Factors {
    float scale = 0;
    float minimum = 0;
  };

  struct Multiples {
    int8_t scale = 1;
    int8_t minimum = 1;
  };

  GridMatrix(const Grid& grid, int64_t weights)
      : codes(weights), groups(weights / grid.group_cols), blocks(weights / grid.block_cols) {}

  std::vector<uint8_t> codes;
  std::vector<Multiples> groups;
  std::vector<Factors> blocks;
};

// Rounds a part of a parameter, whose rows are whole blocks. It is fastest if asked in the parameters' order.
using Rounder = std::function<GridMatrix(int parameter, const StoredPart& part, const Grid& grid)>;

}  // namespace tonic
