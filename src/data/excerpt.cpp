#include "data/excerpt.h"

#include <algorithm>

namespace tonic {

int64_t Excerpt::trained() const { return size() - std::ranges::count(targets, kNoTarget); }

void Excerpt::cut(int64_t max_length, std::vector<Excerpt>& pieces) const {
  for (int64_t begin = 0; begin < size(); begin += max_length) {
    pieces.push_back(slice(begin, std::min(max_length, size() - begin)));
  }
}

}  // namespace tonic
