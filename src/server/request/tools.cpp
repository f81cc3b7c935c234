#include "server/request/tools.h"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "chat/markup.h"

namespace tonic {
namespace {

constexpr size_t kMaxTools = 512;
constexpr size_t kMaxNameBytes = 128;

// The inside of {"type": "function", "function": {...}}.
Parameters function_of(Parameters wrapper) {
  if (wrapper.text("type").value_or("function") != "function") wrapper.refuse("type", "must be 'function'");
  return wrapper.required_object("function");
}

std::vector<Tool> read_tools(Parameters& parameters) {
  const std::span<const Json> entries = parameters.list("tools");
  if (entries.size() > kMaxTools) parameters.refuse("tools", fmt::format("takes up to {} tools", kMaxTools));
  std::vector<Tool> tools;
  for (const Json& entry : entries) {
    Parameters function = function_of(Parameters(entry, fmt::format("tools[{}]", tools.size())));
    Tool tool{.name = function.required_text("name"),
              .parameter = function.path_of("parameters"),
              .schema = function.object("parameters") ? function.find("parameters") : nullptr,
              .strict = function.flag("strict")};
    if (!is_plain_name(tool.name)) {
      function.refuse("name", fmt::format("must be 1 to {} letters, digits, '_', '-' or '.'", kMaxNameBytes));
    }
    if (std::ranges::count(tools, tool.name, &Tool::name) > 0)
      function.refuse("name", "is that of an earlier tool");
    tools.push_back(std::move(tool));
  }
  return tools;
}

}  // namespace

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, is_in_name);
}

ToolOffer read_tool_offer(Parameters& parameters) {
  ToolOffer offer{.callable = read_tools(parameters),
                  .parallel = parameters.flag("parallel_tool_calls", true)};
  const Json* choice = parameters.find("tool_choice");
  if (choice == nullptr || *choice == "auto") return offer;
  if (*choice == "none") return {};

  offer.forced = true;
  if (offer.callable.empty()) parameters.refuse("tool_choice", "asks for a call, but there are no 'tools'");
  if (*choice == "required") return offer;
  if (!choice->is_object())
    parameters.refuse("tool_choice", "must be 'none', 'auto', 'required' or a function");

  const std::string name = function_of(parameters.required_object("tool_choice")).required_text("name");
  std::erase_if(offer.callable, [&](const Tool& tool) { return tool.name != name; });
  if (offer.callable.empty())
    parameters.refuse("tool_choice", "names a function that is not among the 'tools'");
  offer.parallel = false;
  return offer;
}

}  // namespace tonic
