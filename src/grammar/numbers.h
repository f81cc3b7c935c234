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

  int32_t parts = 0;  // If not 0, fractions are multiples of one over this.

  // Says whether it could: the step is a whole number, or a decimal that is one over a whole number, and
  // neither `divisor` nor `parts` goes past kMaxDivisor. Comes before the bounds.
  bool require_multiple_of(double step);

  // These round inwards, so that a text within the bounds is still within them once parsed as a double.
  void require_above(long double bound, bool or_equal);
  void require_below(long double bound, bool or_equal);
};

// Such numbers in JSON. Digits are limited, so that no model can write them for ever, and a number that has a
// bound has no exponent.
Rule number_rule(Rules& rules, const Numbers& numbers);

// A spelling for each of as many numbers as stay apart when read as doubles, or as integers if they are
// whole.
Rule distinct_numbers(Rules& rules);

}  // namespace tonic
