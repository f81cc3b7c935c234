#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>

#include "text/field.h"

namespace tonic {

constexpr uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

// The "model" of tokenizer.json: a vocabulary and ranked merges.
class Bpe {
 public:
  explicit Bpe(const Field& model);
  Bpe(const Bpe&) = delete;

  // Appends a word's ids. Takes O(n log n) time for a word of n bytes.
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  // A lower bound on the number of a word's ids, in linear time. It stops counting once past `enough`.
  int64_t fewest_tokens(std::string_view word, int64_t enough) const;

  std::optional<int32_t> find(std::string_view token) const;

  // By id. Unused ids are empty.
  const std::vector<std::string>& tokens() const { return tokens_; }

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };

  void read_vocabulary(const Field& vocab);
  void read_merges(const Field& merges);

  void encode_cached(std::string_view word, std::vector<int32_t>& ids) const;
  bool falls_back(std::string_view character) const;
  void append_characters(std::string_view word, std::vector<int32_t>& ids) const;
  void merge(std::vector<int32_t>& ids, size_t begin) const;

  std::vector<std::string> tokens_;
  boost::unordered_flat_map<std::string_view, int32_t> ids_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  std::array<size_t, 256> longest_token_with_{};  // for each byte
  std::array<std::optional<int32_t>, 256> fallback_bytes_;
  std::optional<int32_t> unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
  bool cut_at_space_marks_;
  uint32_t serial_;  // tells this model's entries in a thread's cache from those of others
};

}  // namespace tonic
