#pragma once

// From a chat request's messages to the model's prompt.

#include "server/parameters.h"
#include "server/served_model.h"

namespace tonic {

struct Conversation {
  ChatPrompt prompt;
  std::optional<std::string> continued;  // The last message's content, if the reply goes on with it.
};

// Reads messages and whatever else the chat template takes. `tools` is null, or has been checked.
Conversation render_conversation(Parameters& parameters, const Json* tools, const ServedModel& model);

}  // namespace tonic
