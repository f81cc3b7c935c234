#pragma once

// Drafting by lookup: where a reply's last tokens have occurred before, what followed them is a good guess.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/drafts/drafts.h"

namespace tonic {

// A prompt and its replies, as a tree of tokens. Hash chains link the nodes that end the same two tokens. The
// prompt's nodes are its positions.
class TextIndex {
 public:
  using Node = int32_t;
  static constexpr Node kNone = -1;

  // An earlier place where the text ends as it does now, for `length` tokens.
  struct Match {
    Node end = kNone;
    int length = 0;
  };

  explicit TextIndex(std::span<const int32_t> prompt);

  Node prompt_end() const { return prompt_end_; }
  bool is_full() const;

  int32_t token(Node node) const { return entries_[node].token; }
  Node next(Node node) const { return node == kNone ? kNone : entries_[node].next; }

  Node append(Node previous, int32_t token);

  // The longest of the few latest matches that have a token after them.
  Match find(Node end) const;

 private:
  struct Entry {
    int32_t token;
    Node previous;
    Node next = kNone;  // The prompt's end has several, of which this is the first.
    Node same_hash = kNone;
  };

  size_t hash_of(Node node) const;
  void link(Node node);

  std::vector<Entry> entries_;
  std::vector<Node> latest_;  // By hash.
  Node prompt_end_ = kNone;
};

// One reply's place in an index, which it shares with the prompt's other choices.
class Lookup {
 public:
  explicit Lookup(std::shared_ptr<TextIndex> index) : index_(std::move(index)), end_(index_->prompt_end()) {}

  const std::shared_ptr<TextIndex>& index() const { return index_; }
  int64_t reply_tokens() const { return reply_tokens_; }

  // Zero if it has no guess.
  int match_length() const { return match_.length; }
  DraftSource source() const { return source_; }

  // Takes the reply's next token, and says whether it was the guess.
  bool append(int32_t token);

  // Fills `drafts` from the start, and returns how many there are.
  int guess(std::span<int32_t> drafts) const;

 private:
  void search();

  std::shared_ptr<TextIndex> index_;
  TextIndex::Node end_;
  TextIndex::Match match_;
  DraftSource source_ = DraftSource::prompt;
  TextIndex::Node copied_ = TextIndex::kNone;  // Where the reply last followed the prompt for a while.
  int64_t reply_tokens_ = 0;
};

}  // namespace tonic
