#include "engine/drafts/lookup.h"

#include <bit>
#include <utility>

#include "core/random.h"

namespace tonic {
namespace {

constexpr int kSureMatch = 5;

}  // namespace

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
  if (was_guessed && index_->next(guessed) != TextIndex::kNone) {
    match_ = {guessed, match_.length + 1};
  } else {
    search();
  }
  const int enough = source_ == DraftSource::resumed ? 2 : kSureMatch;
  if (match_.length >= enough && match_.end < index_->prompt_end()) copied_ = match_.end;
  return was_guessed;
}

// After an edit, a reply most likely goes on a little past where it left the prompt. One token is enough to
// tell where, while a search of the whole text needs several.
void Lookup::search() {
  constexpr int kLongestSkip = 6;
  match_ = index_->find(end_);
  source_ = match_.end < index_->prompt_end() ? DraftSource::prompt : DraftSource::reply;
  if (match_.length >= kSureMatch || copied_ == TextIndex::kNone) return;
  for (TextIndex::Node node = copied_ + 1; node < std::min(copied_ + 1 + kLongestSkip, index_->prompt_end());
       ++node) {
    if (index_->token(node) != index_->token(end_)) continue;
    match_ = {node, 1};
    source_ = DraftSource::resumed;
    return;
  }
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
