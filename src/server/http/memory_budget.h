#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace tonic {

// Limits the memory of shared objects, each of which counts for as long as it lives.
class MemoryBudget {
 public:
  explicit MemoryBudget(int64_t bytes) : limit_(bytes) {}

  // Counts the object, unless there is no room for it beside the others. One alone always has room.
  bool admit(std::weak_ptr<const void> object, int64_t bytes) {
    std::erase_if(entries_, [](const Entry& entry) { return entry.object.expired(); });
    int64_t total = bytes;
    for (const Entry& entry : entries_) total += entry.bytes;
    if (total > limit_ && !entries_.empty()) return false;
    entries_.push_back({std::move(object), bytes});
    return true;
  }

 private:
  struct Entry {
    std::weak_ptr<const void> object;
    int64_t bytes;
  };

  int64_t limit_;
  std::vector<Entry> entries_;
};

}  // namespace tonic
