#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "server/reply/choice.h"

namespace tonic {

// A prompt's tokens and log-probabilities. The engine reports them to its first choice, and all share them.
class ScoredPrompt {
 public:
  // The prompt outlives this.
  ScoredPrompt(const Prompt& prompt, const Tokenizer& tokenizer);

  // Takes from the front of the list as many as it still lacks.
  void take_from(std::vector<Token>& tokens);

  bool is_complete() const { return tokens_.size() == prompt_.ids.size(); }
  std::span<const PlacedToken> tokens() const { return tokens_; }

 private:
  void add(Token token, bool scored);

  const Prompt& prompt_;
  const Tokenizer& tokenizer_;
  std::vector<PlacedToken> tokens_;
  StreamDecoder decoder_;
  std::string_view unplaced_echo_;  // The part of the prompt's text that no token has covered yet.
  int64_t offset_ = 0;
};

}  // namespace tonic
