#include "data/records/spelled_tokens.h"

namespace tonic {

SpelledTokens::SpelledTokens(const Tokenizer& tokenizer, SpecialTokens policy) : policy_(policy) {
  for (int32_t id = 0; id < tokenizer.vocab_size(); ++id) {
    const std::string_view token = tokenizer.token_bytes(id);
    if (!tokenizer.is_special(id) || token.size() < 2) continue;
    tokens_.emplace(token);
    sizes_.insert(token.size());
    openings_.set(first_two_bytes(token));
    if (id == tokenizer.bos_id() || id == tokenizer.eos_id()) bos_and_eos_.emplace(token);
  }
}

size_t SpelledTokens::first_two_bytes(std::string_view text) {
  return static_cast<uint8_t>(text[0]) << 8 | static_cast<uint8_t>(text[1]);
}

std::string_view SpelledTokens::token_at(std::string_view text) const {
  if (!openings_[first_two_bytes(text)]) return {};
  for (const size_t size : sizes_) {
    if (tokens_.contains(text.substr(0, size))) return text.substr(0, size);
  }
  return {};
}

Spelling SpelledTokens::spelling_of(std::string_view text) const {
  text = text.substr(0, text.find_last_not_of('\n') + 1);
  int64_t count = 0;
  bool is_at_edge = false;
  bool is_bos_or_eos = false;
  for (size_t at = 0; at + 1 < text.size(); ++at) {
    const std::string_view token = token_at(text.substr(at));
    if (token.empty()) continue;
    ++count;
    if (at > 0 && at + token.size() < text.size()) continue;
    is_at_edge = true;
    is_bos_or_eos |= bos_and_eos_.contains(token);
  }
  if (count == 0) return Spelling::none;
  const bool is_markup = is_bos_or_eos || (is_at_edge && count > 1);
  return policy_ == SpecialTokens::allowed || (policy_ == SpecialTokens::found && is_markup)
             ? Spelling::tokens
             : Spelling::characters;
}

}  // namespace tonic
