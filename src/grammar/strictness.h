#pragma once

#include <cstdint>

namespace tonic {

// What becomes of the parts of a JSON Schema that cannot be enforced.
enum class Strictness : uint8_t {
  strict,  // They are an Error, which names the keyword.
  loose,   // They are let go, and the rest is enforced.
};

}  // namespace tonic
