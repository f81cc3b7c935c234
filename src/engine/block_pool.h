#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "engine/prefix_tree.h"

namespace tonic {

// Hands out blocks of a cache by number: pages of keys and values, or slots of recurrent state.
//
// A block is free, used by one or more sequences, or cached: unused, but still holding the end of a known
// prefix. Free blocks are taken first, and then the cached ones that have been unused for longest.
class BlockPool {
 public:
  explicit BlockPool(int64_t count);

  int64_t available() const { return std::ssize(free_) + cached(); }
  int64_t cached() const { return std::ssize(cached_); }
  bool is_used(int32_t number) const { return blocks_[number].users > 0; }

  // One must be available. The prefix that loses it, if any, is in `tree`.
  int32_t take(PrefixTree& tree);

  void share(int32_t number);

  // If it stays cached, one that `matters` little is the first to be taken.
  void release(int32_t number, bool matters = true);

  // Lets others find a used block through `entry`, which is in the prefix, unless that names one already.
  void publish(int32_t number, PrefixTree::Prefix* prefix, int32_t& entry);

 private:
  struct Block {
    int32_t users = 0;
    PrefixTree::Prefix* prefix = nullptr;
    int32_t* entry = nullptr;
    std::list<int32_t>::iterator in_cached;
  };

  std::vector<Block> blocks_;
  std::vector<int32_t> free_;  // The last is taken first, so that a light load keeps to the same memory.
  std::list<int32_t> cached_;  // The first is taken first.
};

}  // namespace tonic
