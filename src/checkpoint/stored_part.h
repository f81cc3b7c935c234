#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace tonic {

// Consecutive rows of a parameter that a family keeps as one tensor, and how that tensor arranges them.
struct StoredPart {
  std::string name;
  std::vector<int64_t> shape;
  int64_t first_row;
  int64_t rows;
  int64_t cols;

  // The rows are this many stacked matrices, one for each expert.
  int64_t matrices = 1;

  // Each matrix is stored as [inputs, outputs].
  bool transposed = false;

  // The first `interleaved_rows` come in groups of `group_rows`, whose two halves alternate in the file.
  int64_t interleaved_rows = 0;
  int64_t group_rows = 0;

  // Unless empty, the place in the file of each row, and of each column.
  std::vector<int32_t> row_places;
  std::vector<int32_t> col_places;

  // What the file has for a value x.
  enum class Form : uint8_t { same, plus_one, minus_exp };
  Form form = Form::same;

  std::string module() const { return name.substr(0, name.rfind('.')); }
  int64_t matrix_rows() const { return rows / matrices; }
  bool alters_rows() const { return !col_places.empty() || form != Form::same; }
  bool is_plain() const {
    return !transposed && interleaved_rows == 0 && row_places.empty() && !alters_rows();
  }

  // The place in the file of one of the part's rows, before any transposition.
  int64_t stored_row(int64_t row) const {
    if (!row_places.empty()) return row_places[row];
    if (row >= interleaved_rows) return row;
    const int64_t half = group_rows / 2;
    const int64_t place = row % group_rows;
    return row - place + 2 * (place % half) + place / half;
  }

  // Give some whole rows the file's order of columns and form of values, and the reverse.
  void alter_rows(std::span<float> values) const;
  void restore_rows(std::span<float> values) const;
};

}  // namespace tonic
