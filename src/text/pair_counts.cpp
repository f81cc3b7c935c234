#include "text/pair_counts.h"

#include <algorithm>
#include <functional>

#include "text/bpe.h"

namespace tonic {

// Each byte is a token of 4 bytes, and an entry of 4 in a pair's list. A merge ends one entry and begins two,
// so the lists at most double. The rest is for slack in the tables and the heap.
int64_t PairCounts::word_bytes(int64_t length) { return 80 + 13 * length; }

PairCounts::PairCounts(const WordCounts& counts, int64_t most_pairs) : most_pairs_(most_pairs) {
  size_t bytes = 0;
  for (const auto& [text, count] : counts) bytes += text.size();
  tokens_.reserve(bytes);
  words_.reserve(counts.size());
  for (const auto& [text, count] : counts) {
    const auto word = static_cast<int32_t>(words_.size());
    const size_t first = tokens_.size();
    words_.push_back({static_cast<uint32_t>(first), static_cast<uint32_t>(text.size()), count});
    for (const char byte : text) tokens_.push_back(static_cast<uint8_t>(byte));
    for (size_t i = first + 1; i < tokens_.size(); ++i) add(tokens_[i - 1], tokens_[i], word);
  }
  enqueue_new_pairs();
}

std::optional<std::pair<int32_t, int32_t>> PairCounts::merge_commonest(int32_t id) {
  // The top is the commonest once its own count is up to date.
  while (!queue_.empty()) {
    std::ranges::pop_heap(queue_);
    const auto [count, inverted_key] = queue_.back();
    queue_.pop_back();
    const uint64_t key = ~inverted_key;
    const auto pair = pairs_.find(key);
    if (pair == pairs_.end()) continue;
    if (pair->second.count != count) {
      enqueue({pair->second.count, inverted_key});
      continue;
    }
    const auto left = static_cast<int32_t>(key >> 32);
    const auto right = static_cast<int32_t>(key);
    const std::vector<int32_t> words = std::move(pair->second.words);
    pairs_.erase(pair);
    for (const int32_t word : words) replace(word, left, right, id);
    enqueue_new_pairs();
    return std::pair(left, right);
  }
  return std::nullopt;
}

void PairCounts::add(int32_t left, int32_t right, int32_t word) {
  Pair& pair = pairs_[pair_key(left, right)];
  if (pair.words.empty()) new_pairs_.push_back(pair_key(left, right));
  if (pair.words.empty() || pair.words.back() != word) pair.words.push_back(word);
  pair.count += words_[word].count;
}

// A pair that begins with the newest token may yet gain.
void PairCounts::subtract(int32_t left, int32_t right, int32_t word, int32_t newest) {
  const auto pair = pairs_.find(pair_key(left, right));
  if (pair == pairs_.end()) return;
  pair->second.count -= words_[word].count;
  if (pair->second.count < 2 && left != newest) pairs_.erase(pair);
}

void PairCounts::replace(int32_t word, int32_t left, int32_t right, int32_t id) {
  int32_t* tokens = &tokens_[words_[word].first];
  const uint32_t size = words_[word].size;
  uint32_t kept = 0;
  for (uint32_t i = 0; i < size; ++i) {
    if (tokens[i] != left || i + 1 == size || tokens[i + 1] != right) {
      tokens[kept++] = tokens[i];
      continue;
    }
    if (kept > 0) {
      subtract(tokens[kept - 1], left, word, id);
      add(tokens[kept - 1], id, word);
    }
    if (++i + 1 < size) {
      subtract(right, tokens[i + 1], word, id);
      add(id, tokens[i + 1], word);
    }
    tokens[kept++] = id;
  }
  words_[word].size = kept;
}

void PairCounts::enqueue(Rank rank) {
  queue_.push_back(rank);
  std::ranges::push_heap(queue_);
}

void PairCounts::enqueue_new_pairs() {
  for (const uint64_t key : std::exchange(new_pairs_, {})) {
    const auto pair = pairs_.find(key);
    if (pair->second.count < 2) {
      pairs_.erase(pair);
      continue;
    }
    pair->second.words.shrink_to_fit();
    enqueue({pair->second.count, ~key});
  }
  if (queue_.size() > most_pairs_) forget_rare_pairs();
}

void PairCounts::forget_rare_pairs() {
  queue_.clear();
  for (const auto& [key, pair] : pairs_) queue_.emplace_back(pair.count, ~key);
  const auto rare = queue_.begin() + static_cast<int64_t>(std::min(queue_.size(), most_pairs_ / 2));
  std::ranges::nth_element(queue_, rare, std::greater());
  for (auto rank = rare; rank != queue_.end(); ++rank) pairs_.erase(~rank->second);
  queue_.erase(rare, queue_.end());
  std::ranges::make_heap(queue_);
}

}  // namespace tonic
