#include "engine/drafts/lookup.h"

#include <bit>
#include <utility>

#include "core/random.h"

namespace tonic {

TextIndex::TextIndex(std::span<const int32_t> prompt) : latest_(std::bit_ceil(prompt.size()), kNone) {
  for (const int32_t token : prompt) prompt_end_ = append(prompt_end_, token);
}

bool TextIndex::is_full() const {
  constexpr int64_t kMostReplyTokens = 1 << 20;
  return std::ssize(entries_) - prompt_end_ > kMostReplyTokens;
}

size_t TextIndex::hash_of(Node node) const {
  return Random(token(entries_[node].previous)).bits(token(node)) & (latest_.size() - 1);
}

void TextIndex::link(Node node) {
  if (entries_[node].previous != kNone)
    entries_[node].same_hash = std::exchange(latest_[hash_of(node)], node);
}

TextIndex::Node TextIndex::append(Node previous, int32_t token) {
  const auto node = static_cast<Node>(entries_.size());
  if (entries_.size() == latest_.size()) {
    latest_.assign(2 * latest_.size(), kNone);
    for (Node earlier = 0; earlier < node; ++earlier) link(earlier);
  }
  entries_.push_back({token, previous});
  if (previous != kNone && next(previous) == kNone) entries_[previous].next = node;
  link(node);
  return node;
}

TextIndex::Match TextIndex::find(Node end) const {
  constexpr int kMostTries = 16;
  constexpr int kLongEnough = 32;
  Match best;
  Node candidate = latest_[hash_of(end)];
  for (int tries = 0; tries < kMostTries && candidate != kNone; ++tries) {
    int length = 0;
    for (Node theirs = candidate, ours = end;
         length < kLongEnough && theirs != kNone && ours != kNone && token(theirs) == token(ours); ++length) {
      theirs = entries_[theirs].previous;
      ours = entries_[ours].previous;
    }
    if (length > std::max(best.length, 1) && next(candidate) != kNone) best = {candidate, length};
    candidate = entries_[candidate].same_hash;
  }
  return best;
}

// A match is followed for as long as it holds, since a search might not find it again among later ones.
bool Lookup::append(int32_t token) {
  ++reply_tokens_;
  const TextIndex::Node guessed = index_->next(match_.end);
  const bool was_guessed = guessed != TextIndex::kNone && index_->token(guessed) == token;
  if (index_->is_full()) {
    match_ = {};
    return was_guessed;
  }
  end_ = index_->append(end_, token);
  const bool goes_on = was_guessed && index_->next(guessed) != TextIndex::kNone;
  match_ = goes_on ? TextIndex::Match{guessed, match_.length + 1} : index_->find(end_);
  return was_guessed;
}

// Text that repeats with a short period runs into the reply's own end, and starts over from there.
int Lookup::guess(std::span<int32_t> drafts) const {
  int count = 0;
  for (TextIndex::Node node = index_->next(match_.end);
       node != TextIndex::kNone && count < std::ssize(drafts);
       node = index_->next(node == end_ ? match_.end : node)) {
    drafts[count++] = index_->token(node);
  }
  return count;
}

}  // namespace tonic
