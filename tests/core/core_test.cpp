#include <cmath>
#include <limits>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/encoding.h"
#include "core/json.h"
#include "core/random.h"
#include "core/sizes.h"
#include "core/thread_pool.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace tonic {
namespace {

float fp8_value(int code) { return static_cast<float>(std::bit_cast<Fp8>(static_cast<uint8_t>(code))); }

TEST(Fp8, RoundsToTheNearestCodeAndTiesToEven) {
  EXPECT_EQ(fp8_value(0x01), 0x1p-9F);
  EXPECT_EQ(fp8_value(0x38), 1.0F);
  EXPECT_EQ(fp8_value(0xfe), -448.0F);
  for (int code = 0; code < 0x7e; ++code) {
    const float middle = (fp8_value(code) + fp8_value(code + 1)) / 2;
    EXPECT_EQ(Fp8(-fp8_value(code)).bits, code | 0x80);
    EXPECT_EQ(Fp8(std::nextafter(middle, 0.0F)).bits, code);
    EXPECT_EQ(Fp8(middle).bits, code + code % 2);
    EXPECT_EQ(Fp8(std::nextafter(middle, 500.0F)).bits, code + 1);
  }
}

TEST(Fp8, SaturatesAndKeepsNan) {
  EXPECT_EQ(Fp8(896.0F).bits, 0x7e);
  EXPECT_EQ(Fp8(-std::numeric_limits<float>::infinity()).bits, 0xfe);
  EXPECT_TRUE(std::isnan(static_cast<float>(Fp8(std::nanf("")))));
}

TEST(Fp8, ExtremeRowsQuantizeToFiniteValues) {
  for (const std::vector<float>& row : {std::vector{0.0F, 0.0F}, {1e-30F, 1e-30F}, {0.01F, 50000.0F}}) {
    Fp8 stored[2];
    float scale = 0;
    kFp8ByRow.encode(row.data(), 2, stored, &scale);
    EXPECT_TRUE(std::isnormal(scale));
    EXPECT_NEAR(static_cast<float>(stored[1]) * scale, row[1], 1e-6 * row[1] + 1e-29);
  }
}

TEST(Bf16, RoundsTiesToEven) {
  EXPECT_EQ(static_cast<float>(Bf16(1 + 0x1p-8F)), 1.0F);
  EXPECT_EQ(static_cast<float>(Bf16(1 + 0x3p-8F)), 1 + 0x1p-6F);
  EXPECT_TRUE(std::isnan(static_cast<float>(Bf16(std::bit_cast<float>(0x7f800001U)))));
}

TEST(F16, RoundsToTheNearestCodeAndTiesToEven) {
  const auto value_of = [](int code) {
    return static_cast<float>(std::bit_cast<F16>(static_cast<uint16_t>(code)));
  };
  EXPECT_EQ(value_of(0x0001), 0x1p-24F);
  EXPECT_EQ(value_of(0xfbff), -65504.0F);
  for (int code = 0; code < 0x7bff; ++code) {
    const float middle = (value_of(code) + value_of(code + 1)) / 2;
    ASSERT_EQ(F16(-value_of(code)).bits, code | 0x8000);
    ASSERT_EQ(F16(std::nextafter(middle, 0.0F)).bits, code);
    ASSERT_EQ(F16(middle).bits, code + code % 2);
  }
  EXPECT_TRUE(std::isinf(static_cast<float>(F16(65520.0F))));
  EXPECT_TRUE(std::isnan(static_cast<float>(F16(std::nanf("")))));
}

TEST(Random, BellHasUnitVarianceAndForksAreUncorrelated) {
  constexpr int kDraws = 100000;
  const Random first = Random(7).fork(0);
  const Random second = Random(7).fork(1);
  double mean = 0;
  double variance = 0;
  double covariance = 0;
  for (int i = 0; i < kDraws; ++i) {
    mean += first.bell(i) / kDraws;
    variance += first.bell(i) * first.bell(i) / kDraws;
    covariance += first.bell(i) * second.bell(i) / kDraws;
  }
  EXPECT_NEAR(mean, 0, 0.015);
  EXPECT_NEAR(variance, 1, 0.02);
  EXPECT_NEAR(covariance, 0, 0.015);
}

TEST(Sizes, OverflowIsAnError) {
  EXPECT_EQ(checked_product({1 << 20, 1 << 20, 2}), int64_t{1} << 41);
  EXPECT_ERROR(checked_product({int64_t{1} << 32, int64_t{1} << 32}), "too large");
  EXPECT_ERROR(checked_sum({std::numeric_limits<int64_t>::max(), 1}), "too large");
}

TEST(ThreadPool, RunsEachTaskOnceAndSurvivesAnError) {
  ThreadPool pool(4);
  EXPECT_ERROR(pool.for_each(9, [](int64_t index, int) { require(index != 5, "task five"); }), "task five");
  for (int count = 0; count < 300; ++count) {
    std::vector<int> runs(count);
    pool.for_each(count, [&](int64_t index, int) { ++runs[index]; });
    ASSERT_EQ(runs, std::vector(count, 1));
  }
}

TEST(Json, KeepsKeyOrderAndTheLastOfARepeatedKey) {
  EXPECT_EQ(parse_json(R"({"z": 1, "a": [{}, null, -2.5], "z": "é"})", "text").dump(),
            R"({"z":"é","a":[{},null,-2.5]})");
}

TEST(Json, ErrorsNameTheOrigin) {
  EXPECT_ERROR(parse_json("{\n]", "config.json"), "config.json is not valid JSON: parse error at line 2");
  EXPECT_ERROR(parse_json(std::string(1000, '['), "the body"), "the body nests deeper than 128");
}

TEST(Files, ErrorsNameThePathAndTheCause) {
  const ScratchFolder folder;
  EXPECT_ERROR(read_text(folder / "absent"), "absent: No such file or directory");
  EXPECT_ERROR(write_file("/dev/full", "text"), "/dev/full: No space left on device");
  write_file(folder / "marked", "\xEF\xBB\xBFtext");
  EXPECT_EQ(read_text(folder / "marked"), "text");
}

TEST(Checksum, IsXxh3HoweverTheBytesArrive) {
  EXPECT_EQ(checksum_of(""), "2d06800538d394c2");
  std::string bytes;
  for (int i = 0; i < 600'001; ++i) bytes += static_cast<char>(i % 251);
  const std::string expected = "98be531689b0fb74";  // What xxHash's XXH3_64bits() gives.
  EXPECT_EQ(checksum_of(bytes), expected);

  Checksum pieces;
  for (size_t at = 0, size = 1; at < bytes.size(); at += size, size += 7)
    pieces.add(std::string_view(bytes).substr(at, size));
  EXPECT_EQ(pieces.hex(), expected);

  const ScratchFolder folder;
  write_file(folder / "bytes", bytes);
  EXPECT_EQ(checksum_of_file(folder / "bytes"), expected);
  EXPECT_ERROR(checksum_of_file(folder / "absent"), "absent: No such file or directory");
  EXPECT_ERROR(checksum_of_file(folder / "."), "Is a directory");
}

}  // namespace
}  // namespace tonic
