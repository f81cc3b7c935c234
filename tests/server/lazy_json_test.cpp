#include "server/http/lazy_json.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "core/random.h"

namespace tonic {
namespace {

// The same value with lists that `lazy` makes, or with plain ones.
Json random_value(Random random, int depth, LazyJson* lazy) {
  const uint64_t kind = random.below(0, depth > 0 ? 5 : 2);
  const auto child = [=](int64_t index) { return random_value(random.fork(index), depth - 1, lazy); };
  if (kind == 0) return random.uniform(1);
  if (kind == 1) return "a \"river\"\n";
  if (kind == 2) return {{"a\"", child(0)}, {"b", child(1)}, {"c", Json::object()}};
  const auto count = static_cast<int64_t>(random.below(1, 9));
  if (lazy != nullptr) return lazy->list(count, child);
  Json list = Json::array();
  for (int64_t index = 0; index < count; ++index) list.push_back(child(index));
  return list;
}

TEST(LazyJson, PiecesOfAnySizeMakeTheLibrarysText) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    LazyJson lazy;
    lazy.add_json(random_value(Random(seed), 4, &lazy));
    lazy.add("!");
    std::string text;
    while (!lazy.empty()) lazy.write(text, text.size() + 1 + seed);
    ASSERT_EQ(text, random_value(Random(seed), 4, nullptr).dump() + "!") << seed;
  }
}

TEST(LazyJson, MakesOnlyTheItemsThatItWrites) {
  LazyJson lazy;
  lazy.add_json({{"all", lazy.list(INT64_MAX, [](int64_t index) { return index; })}});
  std::string text;
  lazy.write(text, 13);
  EXPECT_EQ(text, R"({"all":[0,1,2)");
}

}  // namespace
}  // namespace tonic
