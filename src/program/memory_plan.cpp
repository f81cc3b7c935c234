#include "program/memory_plan.h"

#include <algorithm>
#include <numeric>

#include "core/sizes.h"
#include "ops/backend.h"

namespace tonic {

// Largest first, each at the lowest offset that is free for its whole life. A decoder has few distinct sizes,
// so this lands close to the bytes that are live at the peak.
MemoryPlan plan_memory(std::span<const Lifetime> lifetimes) {
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t index) { return lifetimes[index].bytes; });

  struct Placed {
    int64_t begin;
    int64_t end;
    Lifetime lifetime;
  };
  std::vector<Placed> placed;  // By offset.
  MemoryPlan plan{.offsets = std::vector<int64_t>(lifetimes.size())};
  for (const size_t index : order) {
    const Lifetime& lifetime = lifetimes[index];
    const int64_t bytes = round_up(lifetime.bytes, Backend::kAlignment);
    int64_t begin = 0;
    for (const Placed& other : placed) {
      if (other.begin - begin >= bytes) break;
      const bool concurrent = other.lifetime.first <= lifetime.last && lifetime.first <= other.lifetime.last;
      if (concurrent) begin = std::max(begin, other.end);
    }
    const int64_t end = checked_sum({begin, bytes});
    placed.insert(std::ranges::upper_bound(placed, begin, {}, &Placed::begin), {begin, end, lifetime});
    plan.offsets[index] = begin;
    plan.bytes = std::max(plan.bytes, end);
  }
  return plan;
}

}  // namespace tonic
