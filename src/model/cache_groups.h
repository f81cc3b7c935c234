#pragma once

#include <algorithm>
#include <cstdint>

#include "core/sizes.h"
#include "ops/records.h"

namespace tonic {

// A model's layers fall into groups of equal size, and a page holds kPageTokens tokens for the layers of one
// group. So all groups draw on one pool, and those that see only a window can give pages back early.
struct CacheGroups {
  // Attention kernels may read all of the aligned block of this many keys in which a window starts.
  static constexpr int64_t kKeyBlock = 128;

  int full = 1;  // These come first.
  int windowed = 0;
  int64_t window = 0;

  // Where one kind of layer has smaller pages than the other, this many of them fill a page of the pool.
  int full_parts = 1;
  int windowed_parts = 1;

  bool has_states = false;  // Some layers are recurrent, and keep a slot of state for each sequence instead.

  int parts_of(int group) const { return group < full ? full_parts : windowed_parts; }
  int count() const { return full + windowed; }

  // How many of its first pages a windowed group has no more use for, from the query at `position` on.
  int64_t pages_behind(int64_t position) const {
    return std::max<int64_t>(position + 1 - window, 0) / kKeyBlock * (kKeyBlock / kPageTokens);
  }

  // The most pages that a sequence of up to `length` tokens holds at once.
  int64_t most_pages(int64_t length, int64_t step_tokens) const {
    const int64_t in_window = std::min(length, window + kKeyBlock + step_tokens);
    return full * ceil_div(length, kPageTokens) + windowed * ceil_div(in_window, kPageTokens);
  }
};

}  // namespace tonic
