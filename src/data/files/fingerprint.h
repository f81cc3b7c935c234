#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "data/files/sources.h"

namespace tonic {

// A running hash that is the same on every machine. It notices accidents, not forgeries.
class Fingerprint {
 public:
  void add(uint64_t word);
  void add(std::string_view bytes);

  // The fields named for it, and its files' formats, sizes and contents. The Hub tells a hash of each file.
  // Those on a disk are read whole up to 256 MiB in all, and past that in as much of even samples.
  void add(const Source& source);

  std::string hex() const;

 private:
  uint64_t value_ = 0;
};

// When the last of the files was modified, if the fingerprint only samples them. Otherwise zero.
int64_t sampled_files_modified(const Source& source);

}  // namespace tonic
