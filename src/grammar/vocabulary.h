#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tonic {

class Tokenizer;

// A set of tokens: bit id % 32 of word id / 32.
using TokenMask = std::vector<uint32_t>;

inline void set_token(TokenMask& mask, int32_t id, bool allowed = true) {
  const uint32_t bit = 1U << id % 32;
  mask[id / 32] = allowed ? mask[id / 32] | bit : mask[id / 32] & ~bit;
}

// A model's tokens, arranged for finding all those that a grammar allows.
//
// Inside a JSON string that is nearly all of them, and trying each would take a millisecond or more. So the
// tokens that hold only plain_characters() have ready masks, and only the few others need be tried there.
class Vocabulary {
 public:
  static constexpr int kLongestPlain = 24;  // In characters. Longer tokens count among the others.

  // A trie, listed depth first.
  struct TrieNode {
    int32_t token;  // That ends here, or negative. Tokens with equal bytes get a node each.
    int32_t end;    // The index past this node's descendants.
    int32_t depth;  // How many bytes come before this one.
    uint8_t byte;
  };

  // The bytes of each token. One that is not text, such as a special token, has none.
  explicit Vocabulary(std::vector<std::string> tokens);

  // `size` is the model's, which may differ from the tokenizer's.
  static std::shared_ptr<const Vocabulary> of(const Tokenizer& tokenizer, int64_t size);

  int32_t size() const { return static_cast<int32_t>(tokens_.size()); }
  const std::string& bytes_of(int32_t id) const { return tokens_[id]; }
  size_t longest_token() const { return longest_token_; }

  std::span<const TrieNode> all_tokens() const { return all_tokens_; }
  std::span<const TrieNode> other_tokens() const { return other_tokens_; }
  const TokenMask& plain_tokens_up_to(int characters) const { return plain_tokens_[characters]; }

 private:
  std::vector<TrieNode> trie_of(std::span<const int32_t> sorted_ids) const;

  std::vector<std::string> tokens_;
  size_t longest_token_ = 0;
  std::vector<TrieNode> all_tokens_;
  std::vector<TrieNode> other_tokens_;
  std::vector<TokenMask> plain_tokens_;
};

}  // namespace tonic
