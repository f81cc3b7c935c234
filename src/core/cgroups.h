#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/files.h"

namespace tonic {

// The limits of a process's control groups, of version 1 or 2. The tightest counts, whether it is on the
// process's own group or on one above it.
class Cgroups {
 public:
  explicit Cgroups(const Path& process = "/proc/self");

  // The page cache counts as free, since the kernel drops it before it fails an allocation.
  std::optional<int64_t> free_bytes() const;

  // The quota of processor time, rounded up.
  std::optional<int64_t> cores() const;

 private:
  std::vector<Path> memory_groups_;
  std::vector<Path> cpu_groups_;
};

// The number that follows `key` in a file of the kernel's, or its first word if there is no key.
std::optional<int64_t> read_kernel_number(const Path& file, const std::string& key = {});

}  // namespace tonic
