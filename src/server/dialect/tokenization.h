#pragma once

// vLLM's /tokenize and /detokenize. Each takes a request's body, and throws as parse_completion() does.

#include "chat/parameters.h"
#include "engine/request.h"
#include "server/http/http.h"
#include "server/request/served_model.h"

namespace tonic {

HttpResponse tokenize(std::string_view body, const ServedModel& model, const Limits& limits);
HttpResponse detokenize(std::string_view body, const ServedModel& model, const Limits& limits);

// The tokens of a request's `prompt`, or of its conversation, however small the context is.
std::vector<int32_t> read_tokens(Parameters& parameters, const ServedModel& model);

// A token as text. Part of a character is written as OpenAI writes it, "bytes:\xf0\x9f", and an id that the
// tokenizer lacks as "token_id:N", so that different bytes are never spelled alike.
std::string spell_token(const Tokenizer& tokenizer, int32_t id);

}  // namespace tonic
