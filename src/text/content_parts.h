#pragma once

#include <optional>
#include <string>

#include "core/json.h"

namespace tonic {

// A message's content may be a list of parts like {"type": "text", "text": "..."}, but templates expect a
// string. This joins the parts by new lines, as vLLM does. Nothing, if some part is not text.
std::optional<std::string> join_text_parts(const Json& parts);

}  // namespace tonic
