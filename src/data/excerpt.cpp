#include "data/excerpt.h"

#include <algorithm>

#include "core/error.h"

namespace tonic {

int64_t Excerpt::trained() const { return size() - std::ranges::count(targets, kNoTarget); }

std::span<const int32_t> Excerpt::prompt() const {
  const auto is_trained = [](int32_t target) { return target != kNoTarget; };
  return tokens.first(std::ranges::find_if(targets, is_trained) - targets.begin());
}

void Excerpt::cut(int64_t max_length, std::vector<Excerpt>& pieces) const {
  for (int64_t begin = 0; begin < size(); begin += max_length) {
    pieces.push_back(slice(begin, std::min(max_length, size() - begin)));
  }
}

std::span<const Excerpt> first_batch(std::span<const Excerpt> excerpts, int64_t rows) {
  size_t count = 0;
  for (int64_t filled = 0; count < excerpts.size(); ++count) {
    filled += excerpts[count].size();
    if (filled <= rows) continue;
    require(count > 0, "cannot score {} tokens in a batch of {}", filled, rows);
    break;
  }
  return excerpts.first(count);
}

}  // namespace tonic
