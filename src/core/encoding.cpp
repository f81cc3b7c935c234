#include "core/encoding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "core/error.h"
#include "core/integer_codes.h"
#include "core/mxfp4.h"
#include "core/sizes.h"

namespace tonic {
namespace {

// A codec says what its codes and scales are, and converts one row's part of a group.
struct Fp8Codec {
  using Code = Fp8;
  using Scale = float;
  static constexpr DType kCodeType = DType::fp8;
  static constexpr DType kScaleType = DType::f32;
  static constexpr int kValuesInCode = 1;

  static Scale scale_for(float abs_max) { return fp8_scale(abs_max); }
  static Code encode(const float* values, Scale scale) { return Fp8(values[0] / scale); }
  static void decode(Code code, Scale scale, float* values) { values[0] = static_cast<float>(code) * scale; }
};

struct Mxfp4Codec {
  using Code = uint8_t;
  using Scale = uint8_t;
  static constexpr DType kCodeType = DType::u8;
  static constexpr DType kScaleType = DType::u8;
  static constexpr int kValuesInCode = 2;

  // It puts the largest magnitude in [4, 8), so values that MXFP4 holds come back exactly.
  static Scale scale_for(float abs_max) {
    return std::clamp<int>((std::bit_cast<int32_t>(abs_max) >> 23) - 2, 1, kMaxMxExponent);
  }

  static Code encode(const float* values, Scale exponent) {
    const auto nearest = [inverse = 1 / mx_scale(exponent)](float value) {
      uint32_t code = value < 0 ? 8 : 0;
      for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F})
        code += std::abs(value * inverse) > midpoint;
      return code;
    };
    return nearest(values[0]) | nearest(values[1]) << 4;
  }

  static void decode(Code code, Scale exponent, float* values) {
    values[0] = fp4_value(code) * mx_scale(exponent);
    values[1] = fp4_value(code >> 4) * mx_scale(exponent);
  }
};

auto with_codec(Encoding::Codes codes, const auto& use) {
  return codes == Encoding::Codes::mxfp4 ? use(Mxfp4Codec{}) : use(Fp8Codec{});
}

// Calls visit(index, first column, end column) for each group of a row.
void for_each_group(int64_t group_cols, int64_t cols, const auto& visit) {
  const int64_t width = group_cols > 0 ? group_cols : cols;
  for (int64_t first = 0; first < cols; first += width)
    visit(first / width, first, std::min(first + width, cols));
}

// Each level's place in a table, by the level plus 128. A level that it lacks has the nearest one's.
using Places = std::array<uint8_t, 256>;

constexpr Places places_in(Encoding::Codes codes) {
  const LevelTable table = level_table(codes);
  Places places{};
  for (int level = 0; level < 256; ++level) {
    const auto distance = [&](uint32_t place) {
      const auto entry = static_cast<int>((place < 8 ? table.low : table.high) >> place % 8 * 8 & 0xff);
      return std::max(entry - level, level - entry);
    };
    for (uint8_t place = 1; place < 16; ++place) {
      if (distance(place) < distance(places[level])) places[level] = place;
    }
  }
  return places;
}

// Writes 32 levels, and gives the words of their high bits.
template <IntegerFormat kFormat>
std::array<uint32_t, 2> pack_chunk(const int8_t* levels, std::byte* target) {
  static constexpr Places kPlaces = places_in(kFormat.codes);
  constexpr uint32_t kBytes = 0x01010101;
  constexpr int kHighBits = kFormat.high_words();
  const auto code = [&](int value) -> uint32_t {
    return kFormat.has_table() ? kPlaces[levels[value] + 128] : levels[value] + kFormat.centre();
  };
  uint32_t words[kIntegerChunk / kFormat.values_in_word()] = {};
  std::array<uint32_t, 2> high{};
#pragma GCC unroll 8
  for (int index = 0; index < kIntegerChunk / 4; ++index) {
    const int first = index / 2 * 8 + index % 2 * 2;
    const uint32_t quad = code(first) | code(first + 4) << 8 | code(first + 1) << 16 | code(first + 5) << 24;
    if constexpr (kFormat.values_in_word() == 4) {
      words[index] = quad;
    } else {
      words[index / 2] |= (quad & 0x0f * kBytes) << (index % 2 * 4);
      high[index * kHighBits / 8] |= (quad >> 4 & ((1 << kHighBits) - 1) * kBytes) << (index * kHighBits % 8);
    }
  }
  std::memcpy(target, words, sizeof words);
  return high;
}

template <IntegerFormat kFormat>
bool pack_levels(const LevelRow& row, int64_t group_cols, std::byte* codes, uint16_t* scales) {
  bool are_finite = true;
  const auto put = [&](float factor) {
    *scales = F16(factor).bits;
    are_finite &= (*scales++ & 0x7c00) != 0x7c00;
  };
  for (int64_t col = 0; col < std::ssize(row.levels); col += kIntegerChunk) {
    const auto high = pack_chunk<kFormat>(&row.levels[col], codes + col / kFormat.values_in_word() * 4);
    for (int64_t first = round_up(col, group_cols); first < col + kIntegerChunk; first += group_cols) {
      const LevelRow::Group& group = row.groups[first / row.group_cols];
      put(group.scale);
      if (kFormat.has_offsets) put(group.value_of(0));
    }
    std::memcpy(scales, high.data(), 4 * kFormat.high_words());
    scales += 2 * kFormat.high_words();
  }
  return are_finite;
}

// The levels are those of fp4, which are twice the values, and the scales are powers of two.
bool pack_mxfp4(const LevelRow& row, uint8_t* codes, uint8_t* exponents) {
  static constexpr Places kPlaces = places_in(Encoding::Codes::fp4);
  for (size_t col = 0; col < row.levels.size(); col += 2)
    *codes++ = kPlaces[row.levels[col] + 128] | kPlaces[row.levels[col + 1] + 128] << 4;
  return std::ranges::all_of(row.groups, [&](const LevelRow::Group& group) {
    *exponents = static_cast<uint8_t>(std::ilogb(group.scale) + 128);
    return *exponents++ <= kMaxMxExponent;
  });
}

// Each group's value of the largest magnitude takes the lowest level, which is the furthest from zero. With
// offsets, the group's range is spread over all the levels.
LevelRow nearest_levels(const Encoding& encoding, std::span<const float> values) {
  const IntegerFormat format = format_of(encoding);
  const auto centre = static_cast<float>(format.centre());
  const float lowest = encoding.codes == Encoding::Codes::fp4 ? -12 : format.has_table() ? -127 : -centre;
  LevelRow row;
  row.resize(std::ssize(values), encoding.group_cols);
  for_each_group(encoding.group_cols, std::ssize(values), [&](int64_t group, int64_t first, int64_t end) {
    const auto [least, most] = std::ranges::minmax(values.subspan(first, end - first));
    const float step =
        format.has_offsets ? (most - least) / (2 * centre - 1) : (-least > most ? least : most) / lowest;
    const auto scale = static_cast<float>(F16(step));
    const float offset = format.has_offsets ? least + centre * scale : 0;
    const float inverse = scale != 0 ? 1 / scale : 0;
    row.groups[group] = {.scale = scale, .minimum = -offset};
    for (int64_t col = first; col < end; ++col) {
      const float level = std::min(std::max(-centre, (values[col] - offset) * inverse), centre - 1);
      row.levels[col] = static_cast<int8_t>(static_cast<int>(level + 128.5F) - 128);
    }
  });
  return row;
}

bool has_levels_of(const Encoding& encoding, const Encoding& other) {
  if (!encoding.is_integer() || !other.is_integer() || encoding.codes == other.codes)
    return encoding.codes == other.codes;
  return !format_of(encoding).has_table() && format_of(encoding).bits() >= format_of(other).bits();
}

}  // namespace

void LevelRow::resize(int64_t cols, int64_t cols_in_group) {
  group_cols = cols_in_group;
  levels.resize(cols);
  groups.resize(ceil_div(cols, group_cols));
}

void LevelRow::widen(float* values) const {
  for_each_group(group_cols, std::ssize(levels), [&](int64_t group, int64_t first, int64_t end) {
    for (int64_t col = first; col < end; ++col) values[col] = groups[group].value_of(levels[col]);
  });
}

Encoding common_encoding(const Encoding& a, const Encoding& b) {
  Encoding same = a;
  same.group_rows = std::gcd(a.group_rows, b.group_rows);
  same.group_cols = std::gcd(a.group_cols, b.group_cols);
  same.has_offsets |= b.has_offsets;
  if (!a.is_integer() || !b.is_integer())
    return same.refines(a) && same.refines(b) && a.fp8_activations == b.fp8_activations ? same : Encoding{};
  for (const Encoding& candidate : {a.codes == b.codes ? same : a, b, kInt5, kInt6}) {
    if (candidate.refines(a) && candidate.refines(b)) return candidate;
  }
  return integer_encoding(Encoding::Codes::int8, same.group_cols, same.has_offsets);
}

bool Encoding::refines(const Encoding& other) const {
  return has_levels_of(*this, other) && has_offsets >= other.has_offsets &&
         other.group_rows % group_rows == 0 &&
         (is_grouped() ? other.group_cols % group_cols == 0 : !other.is_grouped());
}

std::string_view Encoding::name() const {
  constexpr std::string_view kNames[] = {"", "", "mxfp4", "int4", "int5", "int6", "int8", "iq4", "nvfp4"};
  if (codes != Codes::fp8) return kNames[static_cast<int>(codes)];
  return is_grouped() ? "fp8-block" : fp8_activations ? "fp8" : "fp8-weight-only";
}

DType Encoding::code_type() const {
  if (is_integer()) return DType::i32;
  return with_codec(codes, [](auto codec) { return codec.kCodeType; });
}

DType Encoding::scale_type() const {
  if (is_integer()) return format_of(*this).record_bytes() == 2 ? DType::f16 : DType::i32;
  return with_codec(codes, [](auto codec) { return codec.kScaleType; });
}

int64_t Encoding::code_cols(int64_t cols) const {
  if (is_integer()) return cols / format_of(*this).values_in_word();
  return with_codec(codes, [&](auto codec) { return cols / codec.kValuesInCode; });
}

int64_t Encoding::scale_cols(int64_t cols) const {
  if (is_integer())
    return ceil_div(cols, record_cols()) * format_of(*this).record_bytes() / size_of(scale_type());
  return is_grouped() ? ceil_div(cols, group_cols) : 1;
}

int64_t Encoding::record_cols() const {
  return format_of(*this).pairs_groups() ? 2 * group_cols : group_cols;
}

bool Encoding::pack(const LevelRow& row, void* row_codes, void* row_scales) const {
  if (*this == kMxfp4)
    return pack_mxfp4(row, static_cast<uint8_t*>(row_codes), static_cast<uint8_t*>(row_scales));
  return with_integer_format(*this, [&]<class Format>(Format) {
    return pack_levels<Format::kValue>(row, group_cols, static_cast<std::byte*>(row_codes),
                                       static_cast<uint16_t*>(row_scales));
  });
}

void Encoding::encode(const float* values, int64_t cols, void* row_codes, void* row_scales) const {
  if (is_integer()) {
    const bool is_finite = pack(nearest_levels(*this, std::span(values, cols)), row_codes, row_scales);
    return require(is_finite, "a weight is too large for {}, whose scales are f16", name());
  }
  with_codec(codes, [&]<class Codec>(Codec) {
    for_each_group(group_cols, cols, [&](int64_t group, int64_t first, int64_t end) {
      float abs_max = 0;
      for (int64_t row = 0; row < group_rows; ++row) {
        for (const float value : std::span(values + row * cols + first, end - first))
          abs_max = std::max(abs_max, std::abs(value));
      }
      const auto scale = Codec::scale_for(abs_max);
      for (int64_t row = 0; row < group_rows; ++row) {
        static_cast<typename Codec::Scale*>(row_scales)[row * scale_cols(cols) + group] = scale;
        auto* code =
            static_cast<typename Codec::Code*>(row_codes) + (row * cols + first) / Codec::kValuesInCode;
        for (int64_t col = first; col < end; col += Codec::kValuesInCode)
          *code++ = Codec::encode(values + row * cols + col, scale);
      }
    });
  });
}

void Encoding::decode(const void* row_codes, const void* row_scales, int64_t cols, float* values) const {
  if (is_integer()) {
    const OctetReader read(*this);
    for (int index = 0; index < cols / 8; ++index) {
      const Octet octet =
          read(static_cast<const uint32_t*>(row_codes), static_cast<const uint16_t*>(row_scales), index);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) values[8 * index + i] = octet[i];
    }
    return;
  }
  with_codec(codes, [&]<class Codec>(Codec) {
    const auto* code = static_cast<const typename Codec::Code*>(row_codes);
    for_each_group(group_cols, cols, [&](int64_t group, int64_t first, int64_t end) {
      const auto scale = static_cast<const typename Codec::Scale*>(row_scales)[group];
      for (int64_t col = first; col < end; col += Codec::kValuesInCode)
        Codec::decode(*code++, scale, values + col);
    });
  });
}

std::optional<Encoding> encoding_named(std::string_view name) {
  const auto* found = std::ranges::find(kNamedEncodings, name, &Encoding::name);
  return found != std::end(kNamedEncodings) ? std::optional(*found) : std::nullopt;
}

}  // namespace tonic
