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

struct MemoryPlan {
  std::vector<int64_t> offsets;  // One for each lifetime, aligned to Backend::kAlignment.
  int64_t bytes = 0;
};

// Places buffers in one arena so that those in use together never overlap.
MemoryPlan plan_memory(std::span<const Lifetime> lifetimes);

}  // namespace tonic
