#include "text/chat_answers.h"

#include <algorithm>

namespace tonic {
namespace {

using jinja::message_number;
using jinja::TextView;

// The same point of the conversation in two renderings.
struct Alignment {
  size_t in_whole = 0;
  size_t in_part = 0;
};

// The end of a message. `whole` may quote it again later, as when a tool's result repeats the tool's name.
Alignment end_of_message(TextView whole, TextView part, int number) {
  Alignment end;
  size_t characters = 0;
  for (size_t at = 0; at < part.size(); ++at) {
    if (message_number(part[at]) != number) continue;
    ++characters;
    end.in_part = at + 1;
  }
  for (size_t at = 0; at < whole.size() && characters > 0; ++at) {
    if (message_number(whole[at]) != number) continue;
    --characters;
    end.in_whole = at + 1;
  }
  return end;
}

// Where in `whole` the two stop agreeing.
size_t end_of_agreement(TextView whole, TextView part, Alignment from) {
  return std::ranges::mismatch(whole.substr(from.in_whole), part.substr(from.in_part)).in1 - whole.begin();
}

size_t next_from_message(TextView text, size_t at) {
  while (at < text.size() && message_number(text[at]) == 0) ++at;
  return at;
}

}  // namespace

AnswerPlaces find_answer(TextView whole, int number, TextView prompt, TextView answered) {
  // The nearest message before it that left any text.
  Alignment asked;
  for (int earlier = number - 1; earlier > 0 && asked.in_whole == 0; --earlier) {
    asked = end_of_message(whole, prompt, earlier);
  }
  if (asked.in_whole == 0) asked = {};
  const size_t begin = prompt.empty() ? next_from_message(whole, 0) : end_of_agreement(whole, prompt, asked);

  Alignment said = end_of_message(whole, answered, number);
  if (said.in_whole <= begin) said = {begin, asked.in_part + begin - asked.in_whole};
  said.in_part = std::min(said.in_part, answered.size());
  const size_t limit = next_from_message(whole, said.in_whole);
  return {.begin = static_cast<int64_t>(begin),
          .message_end = static_cast<int64_t>(said.in_whole),
          .closing_end = static_cast<int64_t>(std::min(end_of_agreement(whole, answered, said), limit)),
          .limit = static_cast<int64_t>(limit)};
}

}  // namespace tonic
