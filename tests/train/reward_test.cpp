#include <gmock/gmock.h>

#include "support/scratch_folder.h"
#include "train/objective/built_in_rewards.h"

namespace tonic {
namespace {

double reward_for(const std::string& spec, const std::string& reply, const std::string& answer = "") {
  const Question question{.answer = answer};
  const std::vector<int32_t> ids(3);
  const std::unique_ptr<Reward> reward = built_in_reward(spec, /*max_tokens=*/10);
  reward->submit({question, ids, reply});
  return reward->collect().at(0);
}

TEST(BuiltInReward, ExactIgnoresOnlyTheMargins) {
  EXPECT_EQ(reward_for("exact", " Paris\n", "Paris"), 1);
  EXPECT_EQ(reward_for("exact", "paris", "Paris"), 0);
  EXPECT_EQ(reward_for("exact", "Paris.", "Paris"), 0);
  EXPECT_EQ(reward_for("exact", " ", "Paris"), 0);
}

TEST(BuiltInReward, NumberComparesTheLastOfEach) {
  EXPECT_EQ(reward_for("number", "2 + 2 is 4.", "4"), 1);
  EXPECT_EQ(reward_for("number", "4, or else 5", "4"), 0);
  EXPECT_EQ(reward_for("number", "It costs $1,200.50", "600.25 * 2 = 1200.5\n#### 1200.5"), 1);
  EXPECT_EQ(reward_for("number", "\\boxed{-3}", "-3"), 1);
  EXPECT_EQ(reward_for("number", "-3", "3"), 0);
  EXPECT_EQ(reward_for("number", "pages 2-3", "3"), 1);
  EXPECT_EQ(reward_for("number", "1,2345", "2345"), 1);
  EXPECT_EQ(reward_for("number", "0.5", ".5"), 1);
  EXPECT_EQ(reward_for("number", "none", "none"), 0);
}

TEST(BuiltInReward, PatternMatchesAnywhereUnlessAnchored) {
  EXPECT_EQ(reward_for("pattern=x=[0-9]", "so x=1."), 1);
  EXPECT_EQ(reward_for("pattern=\\Ax=[0-9]", "so\nx=1."), 0);
}

TEST(BuiltInReward, JsonFollowsItsSchema) {
  EXPECT_EQ(reward_for("json", " [1, 2]\n"), 1);
  EXPECT_EQ(reward_for("json", "[1, 2] is a list"), 0);

  const ScratchFolder folder;
  const Path file = folder.path() / "schema.json";
  write_file(file, R"({"properties": {"age": {"type": "integer", "minimum": 0}}, "required": ["age"]})");
  const std::string spec = "json=" + file.string();
  EXPECT_EQ(reward_for(spec, "{\n\n\n  \"age\"  : 7 }"), 1);
  for (const char* reply : {R"({"age": -7})", "{}", R"({"age": 7)"})
    EXPECT_EQ(reward_for(spec, reply), 0) << reply;
}

TEST(BuiltInReward, LengthIsADistanceInSharesOfTheLimit) {
  EXPECT_DOUBLE_EQ(reward_for("length", ""), -0.3);
  EXPECT_DOUBLE_EQ(reward_for("length=3", ""), 0);
  EXPECT_DOUBLE_EQ(reward_for("length=8", ""), -0.5);
}

}  // namespace
}  // namespace tonic
