#pragma once

#include <memory>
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
  Message message;                   // A text completion has only content.
  std::vector<PlacedToken> tokens;   // Where log-probabilities were asked for.
  std::vector<Token> prompt_tokens;  // For prompt_logprobs, from the second on.
  std::vector<int32_t> generated;
  Finish finish = Finish::none;
  bool has_called = false;  // Whether the choice has called a tool, here or before.
};

// Turns one choice's tokens into text:
//
//   tokens -> StreamDecoder -> ReplyParser, in a chat -> StopFilter, on the content alone -> Delta
class Choice {
 public:
  // The completion outlives the choice.
  Choice(const Completion& completion, int64_t index, const Tokenizer& tokenizer);

  // Adds what the update says to the delta. A stop string, or the end of the only call allowed, finishes the
  // choice before the engine does.
  void accept(Update update);

  const Delta& delta() const { return delta_; }
  Delta take_delta() { return std::exchange(delta_, {.has_called = delta_.has_called}); }

  int64_t generated_tokens() const { return generated_tokens_; }

 private:
  void add_prompt_token(Token token);
  void echo_prompt_token(Token token, bool scored);
  void add_generated(Token token, bool ends_reply);
  void add_text(std::string_view text);

  const Completion& completion_;
  const Prompt& prompt_;
  const Tokenizer& tokenizer_;
  Delta delta_;

  StreamDecoder prompt_decoder_;
  std::string_view unplaced_echo_;  // The part of the prompt's text that no token has covered yet.
  int64_t prompt_tokens_to_come_ = 0;
  int64_t prompt_offset_ = 0;

  StreamDecoder decoder_;
  std::unique_ptr<ReplyParser> parser_;
  StopFilter stop_filter_;
  int64_t offset_;
  int64_t generated_tokens_ = 0;
};

}  // namespace tonic
