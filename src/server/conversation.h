#pragma once

// From a chat request's messages to the model's prompt.

#include "server/parameters.h"
#include "server/served_model.h"

namespace tonic {

// Reads messages and whatever else the chat template takes. `tools` is null, or has been checked.
ChatPrompt render_conversation(Parameters& parameters, const Json* tools, const ServedModel& model);

}  // namespace tonic
