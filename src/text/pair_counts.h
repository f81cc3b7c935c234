#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>

namespace tonic {

using WordCounts = boost::unordered_flat_map<std::string_view, int64_t>;

// The state of learning a BPE: the distinct words as tokens so far, and how often each pair of tokens is
// adjacent in the text.
//
// All the occurrences of a pair arise in the merge that makes its newer token, and from then on its count can
// only fall. So a pair is forgotten as soon as it occurs less than twice. If the pairs outgrow their limit,
// the rarer half goes too, which changes nothing unless the merges get down to pairs that rare.
class PairCounts {
 public:
  // The most memory that a distinct word of this many bytes takes, here and in the WordCounts together.
  static int64_t word_bytes(int64_t length);

  // And that a pair takes: a slot in a table that is being doubled, a place in the heap, and a small block.
  static constexpr int64_t kPairBytes = 224;

  // The words' first tokens are their bytes.
  PairCounts(const WordCounts& counts, int64_t most_pairs);

  // Replaces the commonest pair by `id` everywhere and returns it, unless no pair occurs twice.
  std::optional<std::pair<int32_t, int32_t>> merge_commonest(int32_t id);

 private:
  struct Word {
    uint32_t first;  // In tokens_.
    uint32_t size;
    int64_t count;
  };

  struct Pair {
    int64_t count = 0;
    std::vector<int32_t> words;  // That hold it or once did.
  };

  // A count, and the inverse of a pair's key, which breaks ties in favour of the older tokens.
  using Rank = std::pair<int64_t, uint64_t>;

  void add(int32_t left, int32_t right, int32_t word);
  void subtract(int32_t left, int32_t right, int32_t word, int32_t newest);
  void replace(int32_t word, int32_t left, int32_t right, int32_t id);
  void enqueue(Rank rank);
  void enqueue_new_pairs();
  void forget_rare_pairs();

  size_t most_pairs_;
  std::vector<int32_t> tokens_;
  std::vector<Word> words_;
  boost::unordered_flat_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> new_pairs_;
  std::vector<Rank> queue_;  // A heap. It has each pair once, at its count or above, and some that are gone.
};

}  // namespace tonic
