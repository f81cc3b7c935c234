#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/portable.h"

namespace tonic {

TONIC_PORTABLE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

TONIC_PORTABLE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// To a number of at most `bits` significant bits.
int64_t round_up_to_bits(int64_t value, int bits);

// Arithmetic on sizes that come from users or files. Throws on overflow.
int64_t checked_sum(std::initializer_list<int64_t> terms);
int64_t checked_product(std::initializer_list<int64_t> factors);

// "1.5 GiB"
std::string format_bytes(int64_t bytes);

// "124.4M"
std::string format_count(double count);

}  // namespace tonic
