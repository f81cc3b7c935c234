#include "server/dialect/response_store.h"

#include <algorithm>

#include <gtest/gtest.h>

#include "core/random.h"

namespace tonic {
namespace {

StoredResponse response_of(const std::string& id, size_t bytes) {
  return {.id = id, .body = std::string(bytes, '.')};
}

TEST(ResponseStore, OneThatCanNeverFitDisplacesNothing) {
  ResponseStore store(4096);
  store.add(response_of("small", 100));
  store.add(response_of("large", 4096));
  EXPECT_NE(store.find("small"), nullptr);
  EXPECT_EQ(store.find("large"), nullptr);
}

TEST(ResponseStore, KeepsTheLatestUsedThatFit) {
  constexpr int64_t kLimit = 20'000;
  ResponseStore store(kLimit);
  std::vector<std::pair<std::string, int64_t>> expected;  // Ids and sizes, the last to be used first.
  for (int64_t step = 0; step < 2000; ++step) {
    const Random random = Random(1).fork(step);
    const std::string old_id = std::to_string(step - random.below(0, 30));
    const auto known = std::ranges::find(expected, old_id, &decltype(expected)::value_type::first);
    const bool is_known = known != expected.end();
    if (random.below(1, 4) == 0) {
      ASSERT_EQ(store.erase(old_id), is_known);
      if (is_known) expected.erase(known);
    } else {
      ASSERT_EQ(store.find(old_id) != nullptr, is_known);
      if (is_known) std::rotate(expected.begin(), known, known + 1);
    }

    StoredResponse added = response_of(std::to_string(step), random.below(2, 2000));
    expected.emplace(expected.begin(), added.id, added.bytes());
    store.add(std::move(added));
    int64_t bytes = 0;
    std::erase_if(expected, [&](const auto& entry) { return (bytes += entry.second) > kLimit; });
  }
}

}  // namespace
}  // namespace tonic
