#pragma once

// What a model reads and then writes for each answer of a conversation.

#include <cstdint>
#include <ctime>
#include <vector>

#include "chat/chat_template.h"
#include "chat/conversation.h"

namespace tonic {

// Answers are the assistant's messages, and count from zero. Every function takes the answer at which the
// history `begins`. Zero is the whole conversation. Any other leaves out what came before that answer, except
// the opening system messages and the user's latest question.
class Turns {
 public:
  // The first three outlive it. Templates that write today's date see `date`.
  Turns(const ChatTemplate& chat_template, const TemplateTraits& traits, const Conversation& conversation,
        bool allow_special, const std::tm& date);

  int64_t answers() const { return std::ssize(answers_); }
  int64_t message_of(int64_t answer) const { return answers_[answer].message; }

  // Where the shortest history begins that still has what the answer replies to, such as a tool's result.
  int64_t latest_beginning(int64_t answer) const {
    return answer > 0 && answers_[answer].question_end != message_of(answer) ? answer - 1 : answer;
  }

  // The server's prompt for that answer.
  jinja::Text prompt(int64_t begins, int64_t answer) const;

  struct Reply {
    jinja::Text text;
    size_t last_token = 0;         // Where the special token that ends it starts.
    bool lacks_reasoning = false;  // The message has some, for which the prompt or template leaves no place.
  };

  // What the model would write after that prompt: its reasoning, content and calls, and the end of its turn.
  Reply reply(int64_t begins, int64_t answer, jinja::TextView prompt) const;

  // The finished conversation as the template stores it. Empty if the template will not have that.
  jinja::Text stored(int64_t begins) const;

 private:
  struct Answer {
    int64_t message;
    int64_t question_begin;  // The latest run of the user's messages.
    int64_t question_end;
  };

  jinja::List history(int64_t begins, int64_t end) const;
  void end_turn(Reply& reply) const;

  const ChatTemplate& template_;
  const TemplateTraits& traits_;
  const Json& messages_;
  char32_t plain_;
  jinja::Variables variables_;
  jinja::List values_;
  std::vector<Answer> answers_;
  int64_t system_messages_ = 0;
};

}  // namespace tonic
