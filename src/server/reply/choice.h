#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/reply/stop_filter.h"
#include "server/request/completion.h"

namespace tonic {

int64_t characters_in(std::string_view text);

struct PlacedToken {
  Token token;
  int64_t offset;      // In characters, into the choice's text.
  bool scored = true;  // Nothing predicts a prompt's first token.
};

// What a choice has come to, from its beginning on.
struct Outcome {
  Finish finish = Finish::none;
  std::string stop;              // The stop string that has ended it, if one has.
  bool has_called = false;       // A tool.
  int64_t reasoning_tokens = 0;  // Those up to the end of the reasoning.

  // As the Chat Completions API words it, once the choice has finished.
  const char* finish_reason() const {
    return finish == Finish::length ? "length" : has_called ? "tool_calls" : "stop";
  }
};

// A stretch of one choice: all of it, or an event's worth.
struct Delta {
  Message message;                  // A text completion has only content.
  std::vector<PlacedToken> tokens;  // The reply's, where log-probabilities were asked for.
  std::vector<int32_t> generated;
  Outcome outcome;
};

// Turns one choice's tokens into text:
//
//   tokens -> StreamDecoder -> ReplyParser, in a chat -> StopFilter, on the content alone -> Delta
class Choice {
 public:
  // The completion outlives the choice.
  Choice(const Completion& completion, int64_t index, const Tokenizer& tokenizer);

  // Adds an update of the reply's tokens to the delta. A stop string, or the end of the only call allowed,
  // finishes the choice before the engine does.
  void accept(Update update);

  bool has_finished() const { return delta_.outcome.finish != Finish::none; }
  const Delta& delta() const { return delta_; }
  Delta take_delta() { return std::exchange(delta_, {.outcome = delta_.outcome}); }

 private:
  void add_generated(Token token, bool ends_reply);
  void add_text(std::string_view text);

  const Completion& completion_;
  const Tokenizer& tokenizer_;
  Delta delta_;

  StreamDecoder decoder_;
  std::unique_ptr<ReplyParser> parser_;
  StopFilter stop_filter_;
  int64_t offset_;
  int64_t tokens_ = 0;
};

}  // namespace tonic
