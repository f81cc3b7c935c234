#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "core/random.h"

namespace tonic {

// Unlike std::shuffle, this gives the same order with every standard library.
template <class T>
void shuffle(std::vector<T>& items, Random random) {
  for (int64_t i = std::ssize(items) - 1; i > 0; --i) std::swap(items[i], items[random.below(i, i + 1)]);
}

// 0 to count - 1, shuffled.
inline std::vector<int64_t> permutation(int64_t count, Random random) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  shuffle(order, random);
  return order;
}

}  // namespace tonic
