#include "engine/runner.h"

#include <algorithm>
#include <map>
#include <utility>

namespace tonic {

void Step::sort_by_adapter() {
  if (std::ranges::is_sorted(pieces, {}, &Piece::adapter)) return;
  std::map<int32_t, int32_t> next_rows;
  for (const Piece& piece : pieces) next_rows[piece.adapter] += static_cast<int32_t>(piece.tokens.size());
  for (int32_t first = 0; auto& [_, count] : next_rows) count = std::exchange(first, first + count);

  std::vector<int32_t> new_rows;
  for (const Piece& piece : pieces) {
    for (size_t row = 0; row < piece.tokens.size(); ++row) new_rows.push_back(next_rows[piece.adapter]++);
  }
  for (int32_t& row : output_rows) row = new_rows[row];
  std::ranges::stable_sort(pieces, {}, &Piece::adapter);
}

}  // namespace tonic
