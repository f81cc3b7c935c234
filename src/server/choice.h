#pragma once

#include <string>
#include <vector>

#include "server/completion.h"
#include "server/stop_filter.h"

namespace tonic {

struct PlacedToken {
  Token token;
  int64_t offset;      // In characters, into the choice's text.
  bool scored = true;  // Nothing predicts a prompt's first token.
};

// A stretch of one choice: all of it, or an event's worth.
struct Delta {
  std::string text;
  std::vector<PlacedToken> tokens;  // Where log-probabilities were asked for.
  std::vector<int32_t> generated;
  Finish finish = Finish::none;
};

// Turns one choice's tokens into text.
class Choice {
 public:
  // The completion outlives the choice.
  Choice(const Completion& completion, int64_t index, const Tokenizer& tokenizer);

  // Adds what the update says to the delta. A stop string finishes the choice before the engine does.
  void accept(Update update);

  const Delta& delta() const { return delta_; }
  Delta take_delta() { return std::exchange(delta_, {}); }

 private:
  void echo_prompt_token(Token token, bool scored);
  void add_generated(Token token, bool ends_reply);

  const Completion& completion_;
  const Prompt& prompt_;
  const Tokenizer& tokenizer_;
  Delta delta_;

  StreamDecoder prompt_decoder_;
  std::string_view unplaced_echo_;  // The part of the prompt's text that no token has covered yet.
  int64_t prompt_tokens_to_come_ = 0;
  int64_t prompt_offset_ = 0;

  StreamDecoder decoder_;
  StopFilter stop_filter_;
  int64_t offset_;
};

}  // namespace tonic
