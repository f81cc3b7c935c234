#include "program/memory_plan.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/sizes.h"
#include "ops/backend.h"

namespace tonic {
namespace {

constexpr size_t kNever = std::numeric_limits<size_t>::max();

struct Placed {
  int64_t begin;
  int64_t end;
  size_t first;
  size_t last;
};

// The lender as buffers that are already in place, in order: its loans, which are in use once they fall due,
// and what lies before, between and just after them, which always is.
std::vector<Placed> occupants_of(std::vector<Loan> loans) {
  std::ranges::sort(loans, {}, &Loan::offset);
  std::vector<Placed> placed;
  int64_t reached = 0;
  for (const Loan& loan : loans) {
    const int64_t begin = round_up(loan.offset, Backend::kAlignment);
    const int64_t end = (loan.offset + loan.bytes) / Backend::kAlignment * Backend::kAlignment;
    if (begin >= end) continue;
    if (begin > reached) placed.push_back({reached, begin, 0, kNever});
    placed.push_back({begin, end, loan.until, kNever});
    reached = end;
  }
  placed.push_back({reached, reached + Backend::kAlignment, 0, kNever});
  return placed;
}

}  // namespace

// Largest first, each at the lowest offset that is free for its whole life. A decoder has few distinct sizes,
// so this lands close to the bytes that are live at the peak.
MemoryPlan plan_memory(std::span<const Lifetime> lifetimes, std::vector<Loan> loans) {
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t index) { return lifetimes[index].bytes; });

  std::vector<Placed> placed = occupants_of(std::move(loans));  // By offset. The arena follows the lender.
  const int64_t arena = placed.back().end;
  MemoryPlan plan{std::vector<int64_t>(lifetimes.size()), std::vector<bool>(lifetimes.size())};
  for (const size_t index : order) {
    const Lifetime& lifetime = lifetimes[index];
    const int64_t bytes = round_up(lifetime.bytes, Backend::kAlignment);
    int64_t begin = 0;
    for (const Placed& other : placed) {
      if (other.begin - begin >= bytes) break;
      const bool concurrent = other.first <= lifetime.last && lifetime.first <= other.last;
      if (concurrent) begin = std::max(begin, other.end);
    }
    const int64_t end = checked_sum({begin, bytes});
    placed.insert(std::ranges::upper_bound(placed, begin, {}, &Placed::begin),
                  {begin, end, lifetime.first, lifetime.last});
    plan.borrowed[index] = begin < arena;
    plan.offsets[index] = begin < arena ? begin : begin - arena;
    plan.bytes = std::max(plan.bytes, end - arena);
  }
  return plan;
}

}  // namespace tonic
