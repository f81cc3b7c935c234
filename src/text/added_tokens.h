#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "text/marked_text.h"

namespace tonic {

// An entry of "added_tokens" in tokenizer.json.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // is sought in the normalized text
  bool single_word = false;  // does not match inside a word
  bool lstrip = false;       // swallows the spaces before it
  bool rstrip = false;       // swallows the spaces after it
};

// Finds added tokens in text: the leftmost first, and of those that start together the longest.
class AddedTokens {
 public:
  void add(AddedToken token);

  // Calls on_token for each added token and on_text for each stretch between them, in order.
  void split(MarkedView input, const std::function<void(MarkedView)>& on_text,
             const std::function<void(int32_t)>& on_token) const;

 private:
  struct TrieNode {
    std::map<char, int32_t> children;
    int32_t token = -1;
  };

  const AddedToken* longest_at(MarkedView input, size_t begin) const;

  std::vector<AddedToken> tokens_;
  std::vector<TrieNode> trie_ = std::vector<TrieNode>(1);
  std::bitset<256> first_bytes_;
};

}  // namespace tonic
