#pragma once

#include "chat/conversation.h"

namespace tonic {

// Rewrites whatever the template would refuse or leave out, and nothing else. How a message is rewritten does
// not depend on later turns, so a conversation that grows keeps its cached prefix.
void fit_to_template(Conversation& conversation, const TemplateTraits& traits);

}  // namespace tonic
