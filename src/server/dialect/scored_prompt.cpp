#include "server/dialect/scored_prompt.h"

namespace tonic {

ScoredPrompt::ScoredPrompt(const Prompt& prompt, const Tokenizer& tokenizer)
    : prompt_(prompt), tokenizer_(tokenizer), decoder_(tokenizer), unplaced_echo_(prompt.echo) {
  add({.id = prompt.ids.front()}, false);
}

void ScoredPrompt::take_from(std::vector<Token>& tokens) {
  auto token = tokens.begin();
  for (; token != tokens.end() && !is_complete(); ++token) add(std::move(*token), true);
  tokens.erase(tokens.begin(), token);
}

void ScoredPrompt::add(Token token, bool scored) {
  const std::string text = decoder_.push(token.id);
  const bool added_by_tokenizer = tokenizer_.is_special(token.id) && !unplaced_echo_.starts_with(text);
  const std::string_view covered = unplaced_echo_.substr(0, added_by_tokenizer ? 0 : text.size());
  tokens_.push_back({std::move(token), offset_, scored});
  offset_ += characters_in(covered);
  unplaced_echo_.remove_prefix(covered.size());
}

}  // namespace tonic
