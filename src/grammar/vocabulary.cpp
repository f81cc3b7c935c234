#include "grammar/vocabulary.h"

#include <algorithm>

#include "core/sizes.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace tonic {
namespace {

bool is_plain(std::string_view bytes) {
  const auto needs_escape = [](uint8_t byte) { return byte < 0x20 || byte == '"' || byte == '\\'; };
  return std::ranges::none_of(bytes, needs_escape) && find_invalid_utf8(bytes) == std::string_view::npos;
}

}  // namespace

Vocabulary::Vocabulary(std::vector<std::string> tokens)
    : tokens_(std::move(tokens)), plain_tokens_(kLongestPlain + 1, TokenMask(ceil_div(size(), 32))) {
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < size(); ++id) {
    if (!tokens_[id].empty()) ids.push_back(id);
    longest_token_ = std::max(longest_token_, tokens_[id].size());
  }
  std::ranges::sort(ids, {}, [&](int32_t id) { return std::string_view(tokens_[id]); });

  std::vector<int32_t> others;
  for (const int32_t id : ids) {
    const std::string& bytes = tokens_[id];
    auto characters = std::ssize(bytes) - std::ranges::count_if(bytes, is_continuation_byte);
    if (characters > kLongestPlain || !is_plain(bytes)) {
      others.push_back(id);
      continue;
    }
    for (; characters <= kLongestPlain; ++characters) set_token(plain_tokens_[characters], id);
  }
  all_tokens_ = trie_of(ids);
  other_tokens_ = trie_of(others);
}

std::shared_ptr<const Vocabulary> Vocabulary::of(const Tokenizer& tokenizer, int64_t size) {
  std::vector<std::string> tokens(size);
  for (int32_t id = 0; id < size; ++id) {
    if (!tokenizer.is_special(id)) tokens[id] = tokenizer.token_bytes(id);
  }
  return std::make_shared<const Vocabulary>(std::move(tokens));
}

std::vector<Vocabulary::TrieNode> Vocabulary::trie_of(std::span<const int32_t> sorted_ids) const {
  std::vector<TrieNode> nodes;
  std::vector<size_t> path;  // To the latest token.
  const auto climb_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes[path.back()].end = static_cast<int32_t>(nodes.size());
  };
  std::string_view previous;
  for (const int32_t id : sorted_ids) {
    const std::string_view bytes = tokens_[id];
    const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
    climb_to(std::min(shared, bytes.size() - 1));
    for (const uint8_t byte : bytes.substr(path.size())) {
      nodes.push_back({.token = -1, .depth = static_cast<int32_t>(path.size()), .byte = byte});
      path.push_back(nodes.size() - 1);
    }
    nodes.back().token = id;
    previous = bytes;
  }
  climb_to(0);
  return nodes;
}

}  // namespace tonic
