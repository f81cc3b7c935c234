#pragma once

// How the integer encodings lie in memory, whatever file they came from. A value is
//
//   level x scale + offset
//
// with an f16 scale for each group, and an f16 offset if the encoding has them. A code is its level plus half
// the codes' range, or for iq4 and fp4 the place of its level in a table.
//
// Eight values, an octet, are two quads of four bytes. Value v is byte v / 4 + 2 (v % 2) of quad v / 2 % 2.
// So a CPU takes a quad as the operand of an integer dot product, and a GPU finds two neighbouring values in
// the two halves of a word. int8 stores each quad as a word of the codes. The others have one word for an
// octet, with the low four bits of its first quad in the bytes' low nibbles, and those of its second above.
//
// The scales' tensor has a record for each group, or for each 32 values where that is more:
//
//   int4, int8, iq4   the scale, and any offset
//   fp4               the scales of two groups of 16
//   int5              scale and offset, then a word in which bit q of each byte is the fifth bit for quad q
//   int6              the scales of two groups of 16, then for each a word in which bits 2q and 2q + 1 of
//                     each byte are the fifth and sixth bits for its quad q

#include <bit>

#include "core/encoding.h"
#include "core/portable.h"

namespace tonic {

// A row is a whole number of these.
constexpr int kIntegerChunk = 32;

// The levels of iq4, and twice those of fp4, each plus 128, with the first in the lowest byte.
struct LevelTable {
  uint64_t low;
  uint64_t high;

  TONIC_PORTABLE uint32_t operator[](uint32_t code) const {
    return (code < 8 ? low : high) >> code % 8 * 8 & 0xff;
  }
};

constexpr LevelTable level_table(Encoding::Codes codes) {
  return codes == Encoding::Codes::iq4 ? LevelTable{0x766a5d4f3f2d1801, 0xf1d9c5b5a6998d81}
                                       : LevelTable{0x8c88868483828180, 0x74787a7c7d7e7f80};
}

constexpr int quad_of(int value) { return value / 2 % 2; }
constexpr int byte_of(int value) { return value % 8 / 4 + value % 2 * 2; }

// What kernels need to know of an encoding as they are compiled.
struct IntegerFormat {
  Encoding::Codes codes;
  bool has_offsets;

  constexpr bool has_table() const { return codes == Encoding::Codes::iq4 || codes == Encoding::Codes::fp4; }
  constexpr bool pairs_groups() const {
    return codes == Encoding::Codes::int6 || codes == Encoding::Codes::fp4;
  }
  constexpr int high_words() const {
    return codes == Encoding::Codes::int5 ? 1 : codes == Encoding::Codes::int6 ? 2 : 0;
  }
  constexpr int record_bytes() const { return (has_offsets || pairs_groups() ? 4 : 2) + 4 * high_words(); }
  constexpr int values_in_word() const { return codes == Encoding::Codes::int8 ? 4 : 8; }

  // Of a level, after any table.
  constexpr int bits() const { return codes == Encoding::Codes::int8 || has_table() ? 8 : 4 + high_words(); }
  constexpr int centre() const { return 1 << (bits() - 1); }
};

constexpr IntegerFormat format_of(const Encoding& encoding) { return {encoding.codes, encoding.has_offsets}; }

template <Encoding::Codes kCodes, bool kOffsets = false>
struct FormatConstant {
  static constexpr IntegerFormat kValue{kCodes, kOffsets};
};

// Calls use(FormatConstant) for an integer encoding.
template <class Use>
inline __attribute__((always_inline)) decltype(auto) with_integer_format(const Encoding& encoding,
                                                                         const Use& use) {
  using enum Encoding::Codes;
  if (encoding.codes == int4)
    return encoding.has_offsets ? use(FormatConstant<int4, true>{}) : use(FormatConstant<int4>{});
  if (encoding.codes == int8)
    return encoding.has_offsets ? use(FormatConstant<int8, true>{}) : use(FormatConstant<int8>{});
  if (encoding.codes == int5) return use(FormatConstant<int5, true>{});
  if (encoding.codes == int6) return use(FormatConstant<int6>{});
  return encoding.codes == iq4 ? use(FormatConstant<iq4>{}) : use(FormatConstant<fp4>{});
}

struct Octet {
  uint32_t quads[2];  // Levels plus 128.
  uint32_t factors;   // The scale, and above it the offset.

  TONIC_PORTABLE float operator[](int value) const {
    const auto half = [&](int shift) {
      return static_cast<float>(std::bit_cast<F16>(static_cast<uint16_t>(factors >> shift)));
    };
    const int level =
        static_cast<int>((quad_of(value) == 0 ? quads[0] : quads[1]) >> 8 * byte_of(value) & 0xff) - 128;
    return static_cast<float>(level) * half(0) + half(16);
  }
};

// Reads any integer encoding, for the code that need not be fast.
class OctetReader {
 public:
  explicit OctetReader(const Encoding& encoding)
      : format_(format_of(encoding)), record_shift_(std::countr_zero<uint64_t>(encoding.record_cols()) - 3) {}

  TONIC_PORTABLE int octets_in(int words) const { return words * format_.values_in_word() / 8; }

  TONIC_PORTABLE Octet operator()(const uint32_t* row_codes, const uint16_t* row_scales, int octet) const {
    constexpr uint32_t kBytes = 0x01010101;
    const uint16_t* record = row_scales + (octet >> record_shift_) * (format_.record_bytes() / 2);
    const int half = octet / 2 % 2;
    const uint32_t factors =
        format_.has_offsets ? word_at(record) : record[format_.pairs_groups() ? half : 0];
    if (format_.values_in_word() == 4) return {{row_codes[2 * octet], row_codes[2 * octet + 1]}, factors};

    const auto quad = [&](int second) {
      uint32_t codes = row_codes[octet] >> 4 * second & 0x0f * kBytes;
      if (format_.has_table()) {
        const LevelTable table = level_table(format_.codes);
        return table[codes & 15] | table[codes >> 8 & 15] << 8 | table[codes >> 16 & 15] << 16 |
               table[codes >> 24] << 24;
      }
      if (format_.high_words() == 1) codes |= (word_at(record + 2) >> (octet % 4 * 2 + second) & kBytes) << 4;
      if (format_.high_words() == 2)
        codes |= (word_at(record + 2 + 2 * half) >> (octet % 2 * 4 + 2 * second) & 3 * kBytes) << 4;
      return codes + (128 - format_.centre()) * kBytes;
    };
    return {{quad(0), quad(1)}, factors};
  }

 private:
  TONIC_PORTABLE static uint32_t word_at(const uint16_t* halves) {
    return halves[0] | uint32_t{halves[1]} << 16;
  }

  IntegerFormat format_;
  int record_shift_;  // From an octet to its record.
};

}  // namespace tonic
