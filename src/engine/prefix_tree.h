#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ops/records.h"

namespace tonic {

constexpr int32_t kNoBlock = -1;

// Gives one identity to equal runs of whole pages from a sequence's start. Tokens are compared, not hashed,
// so two prompts can never be taken for each other.
class PrefixTree {
 public:
  struct Prefix;

  struct Key {
    Prefix* parent;
    std::array<int32_t, kPageTokens> tokens;
    std::string salt;  // Of a first page.

    std::strong_ordering operator<=>(const Key& other) const;
  };

  struct Prefix {
    std::vector<int32_t> pages;  // For each group: the page with its last kPageTokens tokens, or kNoBlock.
    const Key* key = nullptr;
    int32_t snapshot = kNoBlock;  // Of the recurrent layers' state at its end.
    int64_t holders = 0;          // It lasts as long as it has any. Its children are among them.
  };

  explicit PrefixTree(int groups) : groups_(groups) {}

  // The caller holds the result. A first page has no parent, and each salt has first pages of its own.
  Prefix* extend(Prefix* parent, std::span<const int32_t, kPageTokens> tokens, const std::string& salt);
  static void hold(Prefix* prefix) { ++prefix->holders; }
  void release(Prefix* prefix);

 private:
  int groups_;
  std::map<Key, Prefix> prefixes_;
};

}  // namespace tonic
