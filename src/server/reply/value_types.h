#pragma once

#include <cstdint>

#include "core/json.h"

namespace tonic {

// A set of JSON's types, in which integers are numbers.
class ValueTypes {
 public:
  static ValueTypes any();
  static ValueTypes only_string();

  // Those that a schema may allow. `root` is what its references point into.
  static ValueTypes of(const Json& schema, const Json& root);

  bool allows(const Json& value) const;
  bool is_only_string() const { return bits_ == only_string().bits_; }

 private:
  explicit ValueTypes(uint8_t bits) : bits_(bits) {}

  uint8_t bits_;
};

// What a schema's "$ref" points to, or null.
const Json* referent_of(const Json& schema, const Json& root);

}  // namespace tonic
