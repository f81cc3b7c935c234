#pragma once

// Where the assistant's answers lie in a rendered conversation.
//
// Rendering ever longer beginnings of a conversation and comparing lengths would not do: many templates write
// a turn differently once it is no longer the last. But every character knows its message (jinja/text.h), so
// the renderings can be lined up at the end of a message, and only the template's text after it compared.

#include <cstdint>

#include "text/jinja/text.h"

namespace tonic {

// In ascending order.
struct AnswerPlaces {
  int64_t begin;        // After the prompt that asks for it.
  int64_t message_end;  // After the last character that the message gave.
  int64_t closing_end;  // After what the template closes the turn with.
  int64_t limit;        // The next character of another message, or the end.
};

// Finds message `number` in `whole`. `prompt` is the messages before it with the generation prompt, and
// `answered` is the messages through it.
AnswerPlaces find_answer(jinja::TextView whole, int number, jinja::TextView prompt, jinja::TextView answered);

}  // namespace tonic
