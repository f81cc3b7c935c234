#include "core/encoding.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "core/random.h"

namespace tonic {
namespace {

// One group's height of rows, encoded and decoded again.
std::vector<float> round_trip(const Encoding& encoding, const std::vector<float>& values, int64_t cols) {
  const int64_t code_bytes = encoding.code_cols(cols) * size_of(encoding.code_type());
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

TEST(Encodings, AreFoundByName) {
  for (const Encoding& encoding : kNamedEncodings) EXPECT_EQ(encoding_named(encoding.name()), encoding);
  EXPECT_EQ(encoding_named("bf16"), std::nullopt);
}

}  // namespace
}  // namespace tonic
