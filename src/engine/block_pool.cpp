#include "engine/block_pool.h"

#include <numeric>
#include <utility>

namespace tonic {

BlockPool::BlockPool(int64_t count) : blocks_(count), free_(count) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int32_t BlockPool::take(PrefixTree& tree) {
  if (free_.empty()) {
    free_.push_back(cached_.front());
    cached_.pop_front();
    Block& evicted = blocks_[free_.back()];
    *evicted.entry = kNoBlock;
    tree.release(std::exchange(evicted.prefix, nullptr));
  }
  const int32_t number = free_.back();
  free_.pop_back();
  blocks_[number].users = 1;
  return number;
}

void BlockPool::share(int32_t number) {
  Block& block = blocks_[number];
  if (block.users++ == 0) cached_.erase(block.in_cached);
}

void BlockPool::release(int32_t number, bool matters) {
  Block& block = blocks_[number];
  if (--block.users > 0) return;
  if (block.prefix != nullptr) {
    block.in_cached = cached_.insert(matters ? cached_.end() : cached_.begin(), number);
  } else {
    free_.push_back(number);
  }
}

void BlockPool::publish(int32_t number, PrefixTree::Prefix* prefix, int32_t& entry) {
  if (entry != kNoBlock) return;
  entry = number;
  blocks_[number].prefix = prefix;
  blocks_[number].entry = &entry;
  PrefixTree::hold(prefix);
}

}  // namespace tonic
