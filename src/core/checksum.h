#pragma once

// XXH3 of 64 bits, as the sixteen hex digits that `xxhsum -H3` prints. It notices accidents, not forgeries.

#include <memory>
#include <string>
#include <string_view>

#include "core/files.h"

struct XXH3_state_s;

namespace tonic {

// The checksum of bytes that arrive in pieces. How they are cut does not matter.
class Checksum {
 public:
  Checksum();

  void add(std::string_view bytes);
  std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

std::string checksum_of(std::string_view bytes);

// Reads the file a piece at a time, so its size costs no memory.
std::string checksum_of_file(const Path& path);

}  // namespace tonic
