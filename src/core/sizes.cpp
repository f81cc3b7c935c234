#include "core/sizes.h"

#include <algorithm>
#include <bit>
#include <span>

#include "core/error.h"

namespace tonic {
namespace {

std::string with_unit(double value, double base, std::span<const char* const> units) {
  size_t unit = 0;
  for (; value >= base && unit + 1 < units.size(); ++unit) value /= base;
  return fmt::format("{:.{}f}{}", value, unit == 0 ? 0 : 1, units[unit]);
}

}  // namespace

int64_t round_up_to_bits(int64_t value, int bits) {
  const int width = static_cast<int>(std::bit_width(static_cast<uint64_t>(value)));
  return round_up(value, int64_t{1} << std::max(width - bits, 0));
}

int64_t checked_sum(std::initializer_list<int64_t> terms) {
  int64_t sum = 0;
  for (const int64_t term : terms) {
    require(!__builtin_add_overflow(sum, term, &sum), "a size is too large to count in 64 bits");
  }
  return sum;
}

int64_t checked_product(std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    require(!__builtin_mul_overflow(product, factor, &product), "a size is too large to count in 64 bits");
  }
  return product;
}

std::string format_bytes(int64_t bytes) {
  constexpr const char* kUnits[] = {" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
  return with_unit(static_cast<double>(bytes), 1024, kUnits);
}

std::string format_count(double count) {
  constexpr const char* kUnits[] = {"", "k", "M", "B", "T"};
  return with_unit(count, 1000, kUnits);
}

}  // namespace tonic
