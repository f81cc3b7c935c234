#include "checkpoint/gguf/blocks.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/core.h>

#include "core/integer_codes.h"

namespace tonic {
namespace {

using Group = LevelRow::Group;

float half_at(const uint8_t* bytes) {
  return static_cast<float>(std::bit_cast<F16>(uint16_t(bytes[0] | bytes[1] << 8)));
}

// Of 32 codes in 16 bytes, the first half are the low nibbles. level(code, index) gives each one's.
void read_nibbles(const uint8_t* __restrict bytes, int8_t* __restrict levels, const auto& level) {
  for (int i = 0; i < 16; ++i) levels[i] = static_cast<int8_t>(level(bytes[i] & 15, i));
  for (int i = 0; i < 16; ++i) levels[16 + i] = static_cast<int8_t>(level(bytes[i] >> 4, 16 + i));
}

template <Encoding::Codes kCodes>
void read_table_nibbles(const uint8_t* bytes, int8_t* levels) {
  read_nibbles(bytes, levels, [](int code, int) { return level_table(kCodes)[code] - 128; });
}

// Q4_0, Q4_1, Q5_0 and Q5_1: the scale, any value for code zero, any fifth bits, and the nibbles.
template <int kBits, bool kHasBase>
void read_plain_block(const uint8_t* block, int8_t* levels, Group* groups) {
  constexpr int kCentre = 1 << (kBits - 1);
  groups[0] = kHasBase ? Group{half_at(block), -kCentre, -half_at(block + 2)} : Group{half_at(block)};
  block += kHasBase ? 4 : 2;
  uint32_t fifth = 0;
  if (kBits == 5) std::memcpy(&fifth, std::exchange(block, block + 4), 4);
  read_nibbles(block, levels, [&](int code, int i) { return code + 16 * (fifth >> i & 1) - kCentre; });
}

void read_q8_0(const uint8_t* block, int8_t* levels, Group* groups) {
  groups[0] = {half_at(block)};
  std::memcpy(levels, block + 2, 32);
}

// Q4_K and Q5_K: two factors, eight scales and minimums of six bits, any fifth bits, and the nibbles.
template <int kBits>
void read_k_block(const uint8_t* __restrict block, int8_t* __restrict levels, Group* groups) {
  constexpr int kCentre = 1 << (kBits - 1);
  const uint8_t* sixes = block + 4;
  const uint8_t* fifth = block + 16;
  const uint8_t* nibbles = fifth + (kBits == 5 ? 32 : 0);
  for (int j = 0; j < 8; ++j) {
    const int scale = j < 4 ? sixes[j] & 63 : (sixes[j + 4] & 15) | sixes[j - 4] >> 6 << 4;
    const int minimum = j < 4 ? sixes[j + 4] & 63 : sixes[j + 4] >> 4 | sixes[j] >> 6 << 4;
    groups[j] = {half_at(block) * static_cast<float>(scale), -kCentre,
                 half_at(block + 2) * static_cast<float>(minimum)};
    for (int i = 0; i < 32; ++i) {
      const int high = kBits == 5 ? fifth[i] >> j & 1 : 0;
      levels[32 * j + i] =
          static_cast<int8_t>((nibbles[j / 2 * 32 + i] >> j % 2 * 4 & 15) + 16 * high - kCentre);
    }
  }
}

// The nibbles, the pairs of high bits, sixteen signed scales, and their factor.
void read_q6_k(const uint8_t* __restrict block, int8_t* __restrict levels, Group* groups) {
  for (int j = 0; j < 16; ++j)
    groups[j] = {half_at(block + 208) * static_cast<float>(static_cast<int8_t>(block[192 + j]))};
  for (int j = 0; j < 8; ++j) {
    const uint8_t* low = block + j / 4 * 64 + j % 2 * 32;
    const uint8_t* high = block + 128 + j / 4 * 32;
    for (int i = 0; i < 32; ++i)
      levels[32 * j + i] =
          static_cast<int8_t>((low[i] >> j % 4 / 2 * 4 & 15) + 16 * (high[i] >> j % 4 * 2 & 3) - 32);
  }
}

void read_iq4_nl(const uint8_t* block, int8_t* levels, Group* groups) {
  groups[0] = {half_at(block)};
  read_table_nibbles<Encoding::Codes::iq4>(block + 2, levels);
}

// A factor, the two high bits and then the four low bits of eight scales, and the nibbles.
void read_iq4_xs(const uint8_t* block, int8_t* levels, Group* groups) {
  for (int j = 0; j < 8; ++j) {
    const int scale = (block[4 + j / 2] >> j % 2 * 4 & 15) + 16 * (block[2 + j / 4] >> j % 4 * 2 & 3);
    groups[j] = {half_at(block) * static_cast<float>(scale - 32)};
    read_table_nibbles<Encoding::Codes::iq4>(block + 8 + 16 * j, levels + 32 * j);
  }
}

// The levels are twice the values.
void read_mxfp4(const uint8_t* block, int8_t* levels, Group* groups) {
  groups[0] = {std::ldexp(1.0F, block[0] - 128)};
  read_table_nibbles<Encoding::Codes::fp4>(block + 1, levels);
}

constexpr Encoding kInt4By32 = integer_encoding(Encoding::Codes::int4, 32);
constexpr Encoding kOffsetInt4 = integer_encoding(Encoding::Codes::int4, 32, /*has_offsets=*/true);

constexpr BlockType kBlockTypes[] = {
    {2, "Q4_0", 32, 18, kInt4By32, read_plain_block<4, false>},
    {3, "Q4_1", 32, 20, kOffsetInt4, read_plain_block<4, true>},
    {6, "Q5_0", 32, 22, kInt5, read_plain_block<5, false>},
    {7, "Q5_1", 32, 24, kInt5, read_plain_block<5, true>},
    {8, "Q8_0", 32, 34, integer_encoding(Encoding::Codes::int8, 32), read_q8_0},
    {12, "Q4_K", 256, 144, kOffsetInt4, read_k_block<4>},
    {13, "Q5_K", 256, 176, kInt5, read_k_block<5>},
    {14, "Q6_K", 256, 210, kInt6, read_q6_k},
    {20, "IQ4_NL", 32, 18, kIq4, read_iq4_nl},
    {23, "IQ4_XS", 256, 136, kIq4, read_iq4_xs},
    {39, "MXFP4", 32, 17, kMxfp4, read_mxfp4},
};

constexpr std::pair<uint32_t, std::string_view> kUnreadTypes[] = {
    {9, "Q8_1"},    {10, "Q2_K"},    {11, "Q3_K"},  {15, "Q8_K"},  {16, "IQ2_XXS"},
    {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},
    {24, "I8"},     {25, "I16"},     {26, "I32"},   {27, "I64"},   {28, "F64"},
    {29, "IQ1_M"},  {34, "TQ1_0"},   {35, "TQ2_0"}, {40, "NVFP4"}};

}  // namespace

void BlockType::read_row(const char* row, int64_t cols, LevelRow& target) const {
  target.resize(cols, encoding.group_cols);
  for (int64_t col = 0; col < cols; col += values, row += bytes)
    read(reinterpret_cast<const uint8_t*>(row), &target.levels[col],
         &target.groups[col / encoding.group_cols]);
}

std::span<const BlockType> block_types() { return kBlockTypes; }

std::string block_type_name(uint32_t id) {
  if (const auto* type = std::ranges::find(kBlockTypes, id, &BlockType::id); type != std::end(kBlockTypes))
    return std::string(type->name);
  const auto* unread = std::ranges::find(kUnreadTypes, id, [](const auto& one) { return one.first; });
  return unread != std::end(kUnreadTypes) ? std::string(unread->second) : fmt::format("type {}", id);
}

}  // namespace tonic
