#pragma once

// From a conversation to the tokens that a model learns it from. Each answer is trained after exactly the
// prompt that the server builds for it, and as the model would write it.

#include <cstdint>
#include <ctime>
#include <span>
#include <vector>

#include "chat/chat_template.h"
#include "chat/traits.h"

namespace tonic {

struct Conversation;

// One sequence. It holds several answers where each one's prompt goes on from the answer before.
struct ChatExample {
  // The tokens [begin, end) that the model writes: all after the prompt, through the end of its turn.
  struct Answer {
    int64_t begin;
    int64_t end;
  };

  std::vector<int32_t> ids;
  std::vector<Answer> answers;
  bool lacks_history = false;    // The earliest turns are left out, since they would not fit.
  bool lacks_reasoning = false;  // An answer has some, for which the template has no place.
};

// Any number of threads may use one at once.
class ChatEncoder {
 public:
  // For `allow_special`, see ChatOptions. Templates that write today's date see `date`.
  ChatEncoder(ChatTemplate chat_template, bool allow_special, const std::tm& date);

  const TemplateTraits& traits() const { return traits_; }

  // Trains the assistant's messages for which `is_trained`, which has a flag for each message. The result is
  // one example, unless the template rewrites earlier turns or an example would pass `most_tokens`. It is
  // longer than that only where one question and its answer are. Time is linear in the result's size.
  std::vector<ChatExample> encode(const Conversation& conversation, const std::vector<bool>& is_trained,
                                  int64_t most_tokens) const;

  // Whether a conversation takes an example for each answer, with or without reasoning in it.
  bool rewrites_turns() const;

 private:
  ChatTemplate template_;
  TemplateTraits traits_;
  bool allow_special_;
  std::tm date_;
};

struct CompletionIds {
  std::vector<int32_t> ids;
  bool is_canonical = false;  // They are those that it has in the joined text.
};

// A completion's tokens, given those of its prompt and of the two joined. Where a token would span the two,
// the prompt keeps the tokens that it is served with, and the completion is encoded apart.
CompletionIds completion_ids(const Tokenizer& tokenizer, std::span<const int32_t> prompt_ids,
                             std::span<const int32_t> joined_ids, jinja::TextView completion);

}  // namespace tonic
