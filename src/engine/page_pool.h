#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "core/sizes.h"
#include "ops/records.h"

namespace tonic {

// Hands out the pages of the KV cache by number. The page freed last is taken first, so a lightly loaded
// server keeps touching the same memory.
class PagePool {
 public:
  explicit PagePool(int64_t pages) : free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

  int64_t free_pages() const { return std::ssize(free_); }

  // Extends `pages` to hold `tokens` tokens, unless that would leave fewer than `spare` pages free.
  bool grow(std::vector<int32_t>& pages, int64_t tokens, int64_t spare = 0) {
    const int64_t missing = ceil_div(tokens, kPageTokens) - std::ssize(pages);
    if (missing + spare > free_pages()) return false;
    pages.insert(pages.end(), free_.rbegin(), free_.rbegin() + missing);
    free_.resize(free_.size() - missing);
    return true;
  }

  void release(std::vector<int32_t>& pages) {
    free_.insert(free_.end(), pages.rbegin(), pages.rend());
    pages.clear();
  }

 private:
  std::vector<int32_t> free_;
};

}  // namespace tonic
