#pragma once

// The `tokenizer.*` keys of a GGUF file.

#include "checkpoint/model_config.h"
#include "text/tokenizer.h"

namespace tonic {

bool has_gguf_tokenizer(const Json& metadata);

// With any chat template. Refuses, by name, a kind of tokenizer or a way of splitting words that it lacks.
Tokenizer read_gguf_tokenizer(const Json& metadata, const std::string& origin);

// Sets the ids that begin a text and end a reply.
void read_gguf_token_ids(const Json& metadata, ModelConfig& config);

// GGUF can only name one of llama.cpp's ways of splitting words. This throws unless one of them gives the
// tokenizer's own ids on a text that tells them apart.
Json gguf_tokenizer_keys(const Tokenizer& tokenizer, const ModelConfig& config);

}  // namespace tonic
