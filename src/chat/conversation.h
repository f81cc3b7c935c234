#pragma once

// The one reader of conversations. The server takes a request through it and the trainer a record, so both
// give the chat template the same thing.

#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "chat/parameters.h"
#include "chat/traits.h"

namespace tonic {

// The members of a message that the reader looks at.
constexpr std::string_view kMessageMembers[] = {
    "role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content", "reasoning", "thinking"};

// As a chat template takes it.
struct Conversation {
  Json messages;
  Json tools;      // Null if the model is shown none.
  Json variables;  // Null, or an object such as {"enable_thinking": false}.

  // For each message, the given ones [begin, end) that it stems from. See fit_to_template().
  struct Origin {
    size_t begin;
    size_t end;
  };
  std::vector<Origin> origins;
};

// Reads the OpenAI API's `messages`, `tools`, `tool_choice`, `chat_template_kwargs` and `reasoning_effort`.
Conversation read_conversation(Parameters& parameters, const TemplateTraits& traits);

}  // namespace tonic
