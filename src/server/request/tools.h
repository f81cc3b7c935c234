#pragma once

// The functions that a chat request offers the model.

#include <string>
#include <vector>

#include "chat/parameters.h"

namespace tonic {

struct Tool {
  std::string name;
  std::string parameter;         // Where the request gives the schema.
  const Json* schema = nullptr;  // Of the arguments. Null means that there are none.
  bool strict = false;           // The schema binds even a call that was not forced.
};

// Points into the request's JSON.
struct ToolOffer {
  std::vector<Tool> callable;  // Those that tool_choice leaves.
  bool forced = false;
  bool parallel = true;
};

// Such a name needs no escaping in JSON, and is one word in any markup.
bool is_plain_name(std::string_view name);

// Reads tools, tool_choice and parallel_tool_calls.
ToolOffer read_tool_offer(Parameters& parameters);

}  // namespace tonic
