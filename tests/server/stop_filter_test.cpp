#include "server/reply/stop_filter.h"

#include <vector>

#include <gtest/gtest.h>

#include "core/random.h"

namespace tonic {
namespace {

TEST(StopFilter, HoldsBackOnlyWhatMayBeginAStop) {
  const std::vector<std::string> stops = {"HALT"};
  StopFilter halted(stops);
  EXPECT_EQ(halted.push("go H"), "go ");
  EXPECT_EQ(halted.push("AL"), "");
  EXPECT_EQ(halted.push("T now"), "");
  EXPECT_TRUE(halted.stopped());
  EXPECT_EQ(halted.finish(), "");

  StopFilter released(stops);
  EXPECT_EQ(released.push("go H"), "go ");
  EXPECT_EQ(released.push("AT"), "HAT");
  EXPECT_FALSE(released.stopped());
}

TEST(StopFilter, PassesTheTextBeforeTheStopHoweverItIsCut) {
  auto random = [draws = 0]() mutable { return Random(1).bits(draws++); };
  const auto word = [&](size_t least, size_t most) {
    std::string text(least + random() % (most - least + 1), ' ');
    for (char& letter : text) letter = "ab"[random() % 2];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    const std::vector<std::string> stops = {word(1, 6)};
    StopFilter filter(stops);
    std::string text;
    std::string passed;
    for (int token = 0; token < 8; ++token) {
      const std::string piece = word(0, 3);
      text += piece;
      passed += filter.push(piece);
    }
    ASSERT_EQ(passed + filter.finish(), text.substr(0, text.find(stops[0]))) << text << " " << stops[0];
    ASSERT_EQ(filter.stopped(), text.find(stops[0]) != std::string::npos);
  }
}

}  // namespace
}  // namespace tonic
