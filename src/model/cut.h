#pragma once

#include <vector>

#include "ops/backend.h"

namespace tonic {

// The part of a parameter that one rank holds: some runs of its rows, laid end to end, and of those a run of
// columns. Weights arrive as rows of the whole parameter, and each rank keeps its part.
struct Cut {
  struct Run {
    int64_t first;
    int64_t count;
  };

  static Cut whole(int64_t rows, int64_t cols) { return {{{0, rows}}, {0, cols}, cols}; }

  int64_t rows() const;
  bool touches(int64_t first_row, int64_t row_count) const;

  // The size of a whole row, in the encoding of `part`, which has this cut's columns.
  int64_t whole_row_bytes(const Tensor& part) const { return part.row_bytes() * whole_cols / cols.count; }

  // For a column with one value for each row.
  Cut rows_alone() const { return {row_runs, {0, 1}, 1}; }

  // Copies this rank's part of some whole rows to `target`.
  void upload(Backend& backend, const Tensor& target, int64_t first_row, int64_t row_count,
              const void* source) const;

  std::vector<Run> row_runs;
  Run cols;
  int64_t whole_cols;
};

}  // namespace tonic
