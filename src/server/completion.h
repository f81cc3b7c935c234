#pragma once

// A request to either completion endpoint, read and checked.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace tonic {

struct ServedModel {
  std::string name;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  std::vector<int32_t> eos_ids;
  bool allow_special_tokens = false;  // In chat messages.
};

enum class Endpoint : uint8_t { text, chat };

struct Prompt {
  std::vector<int32_t> ids;
  std::string echo;  // What the choice's text starts with.
};

struct Completion {
  Endpoint endpoint;
  std::vector<Prompt> prompts;
  int64_t choices_per_prompt = 1;
  Request settings;  // All but the prompt.
  std::vector<std::string> stops;

  bool stream = false;
  bool stream_usage = false;
  bool logprobs = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;

  int64_t choices() const { return std::ssize(prompts) * choices_per_prompt; }
  const Prompt& prompt_of(int64_t choice) const { return prompts[choice / choices_per_prompt]; }
  Request request_for(int64_t choice) const;
};

// Throws an Error, often an ApiError, for whatever the client got wrong. Every request of the result passes
// check().
Completion parse_completion(Endpoint endpoint, std::string_view body, const ServedModel& model,
                            const Limits& limits);

}  // namespace tonic
