#include "text/pair_counts.h"

#include <algorithm>
#include <map>
#include <string>

#include <gtest/gtest.h>

#include "core/random.h"

namespace tonic {
namespace {

using Merges = std::vector<std::pair<int32_t, int32_t>>;

// Few letters, so that there are ties and runs such as "aaa" and "abab".
std::vector<std::string> random_words(Random random) {
  std::vector<std::string> words(120);
  uint64_t draw = 0;
  for (std::string& word : words) {
    word.resize(1 + random.bits(draw++) % 12);
    for (char& letter : word) letter = static_cast<char>('a' + random.bits(draw++) % 4);
  }
  return words;
}

// BPE by its definition: count every pair afresh before each merge.
Merges merges_by_recounting(const std::vector<std::string>& spellings) {
  std::vector<std::vector<int32_t>> words;
  words.reserve(spellings.size());
  for (const std::string& word : spellings) words.emplace_back(word.begin(), word.end());
  for (Merges merges;;) {
    std::map<Merges::value_type, int> counts;
    for (const std::vector<int32_t>& word : words) {
      for (size_t i = 1; i < word.size(); ++i) ++counts[{word[i - 1], word[i]}];
    }
    const auto best = std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
    if (best == counts.end() || best->second < 2) return merges;
    for (std::vector<int32_t>& word : words) {
      for (int64_t i = 1; i < std::ssize(word); ++i) {
        if (std::pair(word[i - 1], word[i]) != best->first) continue;
        word[i - 1] = static_cast<int32_t>(256 + merges.size());
        word.erase(word.begin() + i);
      }
    }
    merges.push_back(best->first);
  }
}

Merges merges_by_tracking(const std::vector<std::string>& words, int64_t most_pairs) {
  WordCounts counts;
  for (const std::string& word : words) ++counts[word];
  PairCounts pairs(counts, most_pairs);
  Merges merges;
  while (const auto pair = pairs.merge_commonest(static_cast<int32_t>(256 + merges.size())))
    merges.push_back(*pair);
  return merges;
}

TEST(PairCounts, MergesAsRecountingDoesAndForgetsOnlyTheRarePairs) {
  for (int seed = 0; seed < 30; ++seed) {
    const std::vector<std::string> words = random_words(Random(seed));
    Merges expected = merges_by_recounting(words);
    ASSERT_EQ(merges_by_tracking(words, 1 << 20), expected) << seed;

    Merges forgetful = merges_by_tracking(words, 48);
    EXPECT_NE(forgetful, expected) << seed;
    forgetful.resize(12);
    expected.resize(12);
    EXPECT_EQ(forgetful, expected) << seed;
  }
}

}  // namespace
}  // namespace tonic
