#pragma once

#include <optional>
#include <string>

#include "chat/parameters.h"
#include "grammar/strictness.h"

namespace tonic {

// What a request holds the content of its replies to: a JSON schema, a pattern, or one of some texts.
struct AnswerFormat {
  enum class Kind : uint8_t { json, regex, choice };

  Kind kind;
  std::string parameter;  // The one that asked for it.
  const Json* value;      // In the request's JSON. For JSON, null means any object.
  Strictness strictness = Strictness::strict;
};

// Reads response_format, and vLLM's structured_outputs, guided_json, guided_regex and guided_choice.
std::optional<AnswerFormat> read_answer_format(Parameters& parameters);

}  // namespace tonic
