#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/files.h"

namespace tonic {

// A folder of pieces of remote files, from which the least recently used go once it is over its capacity.
// Any number of threads and processes may share it. It only saves downloads, so a piece that cannot be read
// or written is simply not there.
class BlockCache {
 public:
  BlockCache(Path folder, int64_t capacity) : folder_(std::move(folder)), capacity_(capacity) {}

  std::optional<std::string> find(const std::string& name) const;
  void add(const std::string& name, std::string_view bytes) const;

 private:
  void trim() const;

  Path folder_;
  int64_t capacity_;
};

}  // namespace tonic
