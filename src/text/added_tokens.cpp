#include "text/added_tokens.h"

#include <algorithm>
#include <utility>

#include <utf8proc.h>

#include "text/utf8.h"

namespace tonic {
namespace {

bool is_word_character(char32_t character) {
  const auto category = utf8proc_category(static_cast<int32_t>(character));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || character == 0x200C || character == 0x200D;
}

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(pop_back_char(before))) ||
         (!after.empty() && is_word_character(pop_front_char(after)));
}

// Removes spaces from the end of `text` that `pop` takes characters from.
std::string_view strip(std::string_view text, char32_t (*pop)(std::string_view&)) {
  for (std::string_view rest = text; !rest.empty() && is_white_space(pop(rest));) text = rest;
  return text;
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  int32_t node = 0;
  for (const char byte : token.content) {
    const auto [child, is_new] = trie_[node].children.emplace(byte, trie_.size());
    node = child->second;
    if (is_new) trie_.emplace_back();
  }
  trie_[node].token = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokens::longest_at(MarkedView input, size_t begin) const {
  const AddedToken* longest = nullptr;
  const TrieNode* node = trie_.data();
  bool plain = false;
  for (size_t at = begin; at < input.text.size(); ++at) {
    const auto child = node->children.find(input.text[at]);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    plain = plain || input.marks[at] == MarkedView::kPlain;
    if (node->token >= 0 && !(plain && tokens_[node->token].special)) longest = &tokens_[node->token];
  }
  return longest;
}

void AddedTokens::split(MarkedView input, const std::function<void(MarkedView)>& on_text,
                        const std::function<void(int32_t)>& on_token) const {
  const std::string_view text = input.text;
  size_t done = 0;
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    const AddedToken* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(input, at) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    const size_t begin = std::exchange(at, at + token->content.size());
    if (token->single_word && touches_word(text.substr(0, begin), text.substr(at))) continue;

    // A token of spaces may lie among those that the one before it swallowed.
    std::string_view before = text.substr(done, std::max(begin, done) - done);
    if (token->lstrip) before = strip(before, pop_back_char);
    if (!before.empty()) on_text(input.slice(before));
    on_token(token->id);
    done = token->rstrip ? text.size() - strip(text.substr(std::max(at, done)), pop_front_char).size() : at;
  }
  if (done < text.size()) on_text(input.slice(done, text.size()));
}

}  // namespace tonic
