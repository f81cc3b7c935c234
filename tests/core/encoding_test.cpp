#include "core/encoding.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "core/integer_codes.h"
#include "core/random.h"

namespace tonic {
namespace {

// One group's height of rows, encoded and decoded again.
std::vector<float> round_trip(const Encoding& encoding, const std::vector<float>& values, int64_t cols) {
  const int64_t code_bytes = encoding.code_bytes(cols);
  std::vector<std::byte> codes(encoding.group_rows * code_bytes);
  std::vector<std::byte> scales(encoding.group_rows * encoding.scale_bytes(cols));
  encoding.encode(values.data(), cols, codes.data(), scales.data());
  std::vector<float> decoded(values.size());
  for (int64_t row = 0; row < encoding.group_rows; ++row)
    encoding.decode(&codes[row * code_bytes], &scales[row * encoding.scale_bytes(cols)], cols,
                    &decoded[row * cols]);
  return decoded;
}

TEST(Encodings, StayWithinTheirPrecisionAndHoldWhatTheyGive) {
  const std::pair<Encoding, float> precisions[] = {
      {kFp8ByRow, 0x1p-4F}, {kFp8ByBlock, 0x1p-4F}, {kMxfp4, 0x1p-2F}};
  for (const auto& [encoding, precision] : precisions) {
    for (int seed = 0; seed < 20; ++seed) {
      const Random random(seed);
      const auto cols = static_cast<int64_t>(32 * (1 + random.below(0, 12)));
      std::vector<float> values(encoding.group_rows * cols);
      float abs_max = 0;
      for (int i = 0; float& value : values) {
        value = std::ldexp(random.bell(++i), seed - 10);
        abs_max = std::max(abs_max, std::abs(value));
      }
      const std::vector<float> decoded = round_trip(encoding, values, cols);
      const std::vector<float> again = round_trip(encoding, decoded, cols);
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_NEAR(decoded[i], values[i], precision * abs_max) << encoding.name() << ", seed " << seed;
        ASSERT_FLOAT_EQ(again[i], decoded[i]) << encoding.name() << ", seed " << seed;
      }
    }
  }
}

// Levels that an encoding has, with factors that f16 holds exactly.
LevelRow random_levels(const Encoding& encoding, int64_t cols, const Random& random) {
  const IntegerFormat format = format_of(encoding);
  LevelRow row;
  row.resize(cols, encoding.group_cols);
  uint64_t draw = 0;
  for (int8_t& level : row.levels) {
    const auto code = static_cast<int>(random.below(++draw, format.has_table() ? 16 : 2 * format.centre()));
    level = static_cast<int8_t>(
        (format.has_table() ? static_cast<int>(level_table(format.codes)[code]) : code) - format.centre());
  }
  const auto factor = [&] { return (static_cast<float>(random.below(++draw, 2000)) - 1000) / 1024; };
  for (LevelRow::Group& group : row.groups)
    group = {.scale = factor(), .minimum = encoding.has_offsets ? factor() : 0};
  return row;
}

TEST(Encodings, HoldTheLevelsOfAnyThatTheyHaveInCommon) {
  using enum Encoding::Codes;
  const Encoding all[] = {
      kInt4, integer_encoding(int4, 32, true), integer_encoding(int4, 64), kInt5, kInt6, kInt8, kIq4, kFp4};
  for (int seed = 0; const Encoding& own : all) {
    for (const Encoding& other : all) {
      const Random random(++seed);
      const auto cols = static_cast<int64_t>(32 * (1 + random.below(0, 12)));
      const LevelRow row = random_levels(own, cols, random);
      const Encoding common = common_encoding(own, other);
      ASSERT_TRUE(common.refines(own) && common.refines(other)) << own.name() << " and " << other.name();

      std::vector<std::byte> codes(common.code_bytes(cols));
      std::vector<std::byte> scales(common.scale_bytes(cols));
      std::vector<float> expected(cols);
      std::vector<float> decoded(cols);
      ASSERT_TRUE(common.pack(row, codes.data(), scales.data()));
      common.decode(codes.data(), scales.data(), cols, decoded.data());
      row.widen(expected.data());
      ASSERT_EQ(decoded, expected) << own.name() << " in " << common.name();
    }
  }
}

TEST(Encodings, AreFoundByName) {
  for (const Encoding& encoding : kNamedEncodings) EXPECT_EQ(encoding_named(encoding.name()), encoding);
  EXPECT_EQ(encoding_named("bf16"), std::nullopt);
}

}  // namespace
}  // namespace tonic
