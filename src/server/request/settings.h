#pragma once

#include "chat/parameters.h"
#include "engine/request.h"
#include "server/request/served_model.h"

namespace tonic {

// Reads how tokens are chosen and which of them end a reply: the part of the engine's request that both
// completion endpoints spell alike.
Request read_settings(Parameters& parameters, const ServedModel& model, const Limits& limits);

// The defaults that the text of a model's generation_config.json gives. It may be empty.
Sampling default_sampling(std::string_view generation_config);

}  // namespace tonic
