#pragma once

#include <limits>

#include "grammar/rules.h"

namespace tonic {

// A set of numbers. A long double holds any 64-bit integer exactly.
struct Numbers {
  static constexpr int32_t kMaxDivisor = 1000;

  bool whole = false;
  long double least = -std::numeric_limits<long double>::infinity();
  long double most = std::numeric_limits<long double>::infinity();
  int32_t divisor = 1;  // Of whole numbers.

  // These round inwards, so that a text within the bounds is still within them once parsed as a double.
  void require_above(long double bound, bool or_equal);
  void require_below(long double bound, bool or_equal);
};

// Such numbers in JSON. Digits are limited, so that no model can write them for ever, and a number that has a
// bound has no exponent.
Rule number_rule(Rules& rules, const Numbers& numbers);

}  // namespace tonic
