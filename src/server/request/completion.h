#pragma once

// A request to either completion endpoint, read and checked.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"
#include "server/request/served_model.h"

namespace tonic {

enum class Endpoint : uint8_t { text, chat };

struct Prompt {
  std::vector<int32_t> ids;
  std::string echo;  // What the choice's text starts with.
};

struct Completion {
  Endpoint endpoint;
  std::vector<Prompt> prompts;
  int64_t choices_per_prompt = 1;
  Request settings;               // All but the prompt.
  std::optional<ReplyForm> form;  // Of a chat's replies.

  std::vector<std::string> stops;
  bool keep_stop = false;
  bool skip_special = true;

  bool stream = false;
  bool stream_usage = false;
  bool running_usage = false;  // In every event.
  bool draft_usage = false;
  bool logprobs = false;
  bool echo_logprobs = false;                  // The log-probabilities begin with the prompt's.
  std::optional<int32_t> prompt_alternatives;  // For prompt_logprobs, which is vLLM's way to ask for those.
  int32_t alternatives = 0;
  bool return_token_ids = false;
  bool tokens_as_ids = false;

  int64_t choices() const { return std::ssize(prompts) * choices_per_prompt; }
  int64_t prompt_index(int64_t choice) const { return choice / choices_per_prompt; }
  const Prompt& prompt_of(int64_t choice) const { return prompts[prompt_index(choice)]; }
  Request request_for(int64_t choice) const;
};

// Refuses a request for any other model.
void check_model_name(const std::optional<std::string>& name, const ServedModel& model);

// Throws an Error, often an ApiError, for whatever the client got wrong. Every request of the result passes
// check().
Completion parse_completion(Endpoint endpoint, std::string_view body, const ServedModel& model,
                            const Limits& limits);

// The same, of a body that has been parsed.
Completion read_completion(Endpoint endpoint, const Json& body, const ServedModel& model,
                           const Limits& limits);

}  // namespace tonic
