#pragma once

// The grammars behind response_format and tool_choice. Each admits only what the reply parser will read back
// as the request asked.

#include <memory>
#include <optional>

#include "engine/request.h"
#include "server/request/answer_format.h"
#include "server/request/served_model.h"
#include "server/request/tools.h"

namespace tonic {

// For a reply that is the answer and nothing else.
std::shared_ptr<const Grammar> text_grammar(const AnswerFormat& format, const ServedModel& model,
                                            const Limits& limits);

// Null if the request leaves the reply free. Reasoning always is.
std::shared_ptr<const Grammar> chat_grammar(const std::optional<AnswerFormat>& format, const ToolOffer& offer,
                                            const ReplyForm& form, const ServedModel& model,
                                            const Limits& limits);

}  // namespace tonic
