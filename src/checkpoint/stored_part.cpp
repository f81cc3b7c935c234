#include "checkpoint/stored_part.h"

#include <algorithm>
#include <cmath>

namespace tonic {
namespace {

int64_t stored_col(const StoredPart& part, int64_t col) {
  return part.col_places.empty() ? col : part.col_places[col];
}

}  // namespace

void StoredPart::alter_rows(std::span<float> values) const {
  if (!alters_rows()) return;
  std::vector<float> row(cols);
  for (; !values.empty(); values = values.subspan(cols)) {
    std::ranges::copy(values.first(cols), row.begin());
    for (int64_t col = 0; const float value : row) {
      values[stored_col(*this, col++)] = form == Form::plus_one    ? value + 1
                                         : form == Form::minus_exp ? -std::exp(value)
                                                                   : value;
    }
  }
}

void StoredPart::restore_rows(std::span<float> values) const {
  if (!alters_rows()) return;
  std::vector<float> row(cols);
  for (; !values.empty(); values = values.subspan(cols)) {
    std::ranges::copy(values.first(cols), row.begin());
    for (int64_t col = 0; col < cols; ++col) {
      const float value = row[stored_col(*this, col)];
      values[col] = form == Form::plus_one ? value - 1 : form == Form::minus_exp ? std::log(-value) : value;
    }
  }
}

}  // namespace tonic
