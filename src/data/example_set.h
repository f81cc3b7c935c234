#pragma once

// The questions or preferences that a run trains on. Unlike a TokenStream's rows they are never packed or cut
// in two, and they are all in memory. Each epoch deals every one once, in an order that follows from the
// seed.

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "data/records/post_training.h"
#include "data/token_stream.h"

namespace tonic {

// `Item` is Question or Preference.
template <class Item>
class ExampleSet {
 public:
  // Of the options it reads the vocabulary, the length, the seed and the share to hold out.
  ExampleSet(DataSpec data, const Tokenizer& tokenizer, const StreamOptions& options);

  std::span<const Item> trained() const { return trained_; }
  std::span<const Item> held_out() const { return held_out_; }

  // As a TokenStream's. A source's weight is its share of the items.
  std::span<const SourceInfo> sources() const { return sources_; }
  std::span<const SourceInfo> eval_sources() const { return eval_sources_; }
  const std::string& fingerprint() const { return fingerprint_; }

  int64_t longest() const { return longest_; }
  double mean_of(const std::function<int64_t(const Item&)>& count) const;  // Over those that are trained.
  bool has_chats() const { return has_chats_; }

  const Item& next();

  // Adds to the tokens that the item's source has served.
  void count_tokens(const Item& item, int64_t tokens) { sources_[item.source].tokens_served += tokens; }

  // continue_from() takes it too.
  Json position() const;
  void seek(const Json& position);

 private:
  std::vector<Item> read(const Source& source, Encoder& encoder, int64_t seq_len, SourceInfo& info);

  DataSpec data_;
  uint64_t seed_;
  std::string fingerprint_;
  std::vector<SourceInfo> sources_;
  std::vector<SourceInfo> eval_sources_;
  std::vector<Item> trained_;
  std::vector<Item> held_out_;
  int64_t longest_ = 0;
  bool has_chats_ = false;

  int64_t dealt_ = 0;
  std::vector<int64_t> order_;  // Of this epoch, or empty.
};

// Whether the first record is a whole text, with no prompt for a model to reply to.
bool begins_with_document(DataSpec data);

}  // namespace tonic
