#pragma once

// OpenAI's Completions and Chat Completions APIs, with vLLM's extensions.

#include "server/dialect/reply_writer.h"

namespace tonic {

std::unique_ptr<ReplyWriter> make_completion_writer(const ReplyContext& context);

}  // namespace tonic
