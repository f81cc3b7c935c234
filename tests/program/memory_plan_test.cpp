#include "program/memory_plan.h"

#include <gtest/gtest.h>

#include "core/random.h"
#include "ops/backend.h"

namespace tonic {
namespace {

TEST(MemoryPlan, AChainNeedsOnlyTwoBuffers) {
  std::vector<Lifetime> chain(20);
  for (size_t op = 0; op < chain.size(); ++op) chain[op] = {1024, op, op + 1};
  EXPECT_EQ(plan_memory(chain).bytes, 2048);
}

TEST(MemoryPlan, ABufferMaySpanNeighbouringLoansUntilTheFirstIsDue) {
  const std::vector<Loan> loans = {{512, 512, 9}, {1024, 512, 5}, {1792, 512, 9}};
  const auto arena_for = [&](Lifetime lifetime) { return plan_memory(std::span(&lifetime, 1), loans).bytes; };
  EXPECT_EQ(arena_for({1024, 0, 4}), 0);
  EXPECT_EQ(arena_for({1024, 0, 5}), 1024);
  EXPECT_EQ(arena_for({1280, 0, 4}), 1280);
}

TEST(MemoryPlan, BuffersInUseTogetherNeverOverlap) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    const Random random(seed);
    std::vector<Lifetime> lifetimes;
    for (uint64_t i = 0; i < 180; i += 3) {
      const size_t first = random.below(i, 40);
      lifetimes.push_back(
          {1 + static_cast<int64_t>(random.below(i + 1, 5000)), first, first + random.below(i + 2, 10)});
    }
    constexpr int64_t kLoanBytes = 3000;
    std::vector<Loan> loans(seed % 8);
    for (int64_t i = 0; i < std::ssize(loans); ++i)
      loans[i] = {i * kLoanBytes, kLoanBytes, random.below(200 + i, 50)};
    const MemoryPlan plan = plan_memory(lifetimes, loans);
    const auto end_of = [&](size_t i) { return plan.offsets[i] + lifetimes[i].bytes; };
    for (size_t a = 0; a < lifetimes.size(); ++a) {
      ASSERT_EQ(plan.offsets[a] % Backend::kAlignment, 0);
      ASSERT_LE(end_of(a), plan.borrowed[a] ? std::ssize(loans) * kLoanBytes : plan.bytes);
      for (const Loan& loan : loans) {
        const bool within =
            plan.borrowed[a] && plan.offsets[a] < loan.offset + loan.bytes && loan.offset < end_of(a);
        ASSERT_TRUE(!within || lifetimes[a].last < loan.until) << "seed " << seed;
      }
      for (size_t b = 0; b < a; ++b) {
        const bool apart_in_time =
            lifetimes[a].last < lifetimes[b].first || lifetimes[b].last < lifetimes[a].first;
        const bool apart_in_memory = plan.borrowed[a] != plan.borrowed[b] || end_of(a) <= plan.offsets[b] ||
                                     end_of(b) <= plan.offsets[a];
        ASSERT_TRUE(apart_in_time || apart_in_memory) << "seed " << seed;
      }
    }
  }
}

}  // namespace
}  // namespace tonic
