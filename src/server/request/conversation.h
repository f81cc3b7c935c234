#pragma once

// From a chat request's messages to the model's prompt.

#include "chat/parameters.h"
#include "server/request/served_model.h"

namespace tonic {

struct RenderedChat {
  ChatPrompt prompt;
  std::optional<std::string> continued;  // The last message's content, if the reply goes on with it.
};

// Throws TooManyTokens for a prompt of more than `max_tokens`.
RenderedChat render_conversation(Parameters& parameters, const ServedModel& model, int64_t max_tokens);

}  // namespace tonic
