#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tonic {

// A buffer that is in use from op `first` to op `last`, both included.
struct Lifetime {
  int64_t bytes;
  size_t first;
  size_t last;
};

// A run of some other allocation, the lender, that is free before op `until`. Loans do not overlap.
struct Loan {
  int64_t offset;
  int64_t bytes;
  size_t until;
};

struct MemoryPlan {
  // One of each for each lifetime.
  std::vector<int64_t> offsets;  // Aligned to Backend::kAlignment.
  std::vector<bool> borrowed;    // The offset is into the lender, not the arena.
  int64_t bytes = 0;             // Of the arena.
};

// Places buffers in the loans, or else in one arena, so that those in use together never overlap.
MemoryPlan plan_memory(std::span<const Lifetime> lifetimes, std::vector<Loan> loans = {});

}  // namespace tonic
