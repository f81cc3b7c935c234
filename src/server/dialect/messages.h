#pragma once

// Anthropic's Messages API.

#include "server/dialect/reply_writer.h"

namespace tonic {

// Each takes a request's body, and throws as parse_completion() does.
JobSpec parse_message_request(std::string_view body, const ServedModel& model, const Limits& limits);
HttpResponse count_message_tokens(std::string_view body, const ServedModel& model);

std::unique_ptr<ReplyWriter> make_message_writer(const ReplyContext& context);

}  // namespace tonic
