#pragma once

// The tokens that give a chat its structure. A base model often has them, with a template, but has never
// been trained on them.

#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "text/tokenizer.h"

namespace tonic {

// The special token that follows an answer.
std::optional<int32_t> end_of_turn(const Tokenizer& tokenizer);

// Those of the template's marks that the embedding or the head cannot tell from other tokens, in order. No
// adapter on the layers between could make the model read or write them.
std::vector<int32_t> untrained_chat_tokens(const Checkpoint& model, const Tokenizer& tokenizer);

}  // namespace tonic
