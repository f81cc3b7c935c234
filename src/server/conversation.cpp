#include "server/conversation.h"

#include <algorithm>
#include <array>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/content_parts.h"

namespace tonic {
namespace {

std::string read_content(Parameters& message, bool may_be_absent) {
  const Json* content = message.find("content");
  if (content == nullptr && may_be_absent) return {};
  if (content != nullptr && content->is_string()) return *content;
  if (content == nullptr || !content->is_array()) {
    message.refuse("content", "must be a string or a list of text parts");
  }
  std::optional<std::string> text = join_text_parts(*content);
  if (!text) message.refuse("content", R"(may hold only parts like {"type": "text", "text": "..."})");
  return std::move(*text);
}

// The API carries arguments as JSON text, and templates take them as an object. Text that is not JSON, such
// as that of a call which was cut short, stays as it is.
Json read_arguments(Parameters& function) {
  const Json* value = function.find("arguments");
  if (value == nullptr || *value == "") return Json::object();
  if (!value->is_string()) return *value;
  try {
    return parse_json(value->get_ref<const std::string&>(), "the arguments");
  } catch (const Error&) {
    return *value;
  }
}

Json::array_t read_calls(Parameters& message) {
  Json::array_t calls;
  for (const Json& entry : message.list("tool_calls")) {
    Parameters call(entry, fmt::format("{}[{}]", message.path_of("tool_calls"), calls.size()));
    Parameters function = call.required_object("function");
    calls.push_back(
        {{"id", call.text("id").value_or("")},
         {"type", "function"},
         {"function", {{"name", function.required_text("name")}, {"arguments", read_arguments(function)}}}});
  }
  return calls;
}

void add_assistant_fields(Parameters& given, const TemplateTraits& traits, Json& message) {
  const bool harmony = traits.call_style == CallStyle::harmony;
  for (const char* field : {"function_call", "audio"}) {
    if (given.find(field) != nullptr) given.refuse(field, "is not supported");
  }
  Json::array_t calls = read_calls(given);
  if (harmony && calls.size() > 1) given.refuse("tool_calls", "may hold only one call with this model");

  // Beside a call, gpt-oss's template takes content or reasoning but not both.
  const std::string reasoning =
      given.text("reasoning_content").value_or(given.text("reasoning").value_or(""));
  if (!reasoning.empty() && !(harmony && !calls.empty() && message["content"] != "")) {
    message[harmony ? "thinking" : "reasoning_content"] = reasoning;
  }

  if (calls.empty()) return;
  if (traits.shows_tools) {
    message["tool_calls"] = std::move(calls);
    return;
  }
  // The template would drop them, so they go in as the model was made to write them.
  for (const Json& call : calls) {
    message["content"].get_ref<std::string&>() +=
        fmt::format(R"({{"name": {}, "parameters": {}}})", call["function"]["name"].dump(),
                    call["function"]["arguments"].dump());
  }
}

// Templates test whether a field is there, so one that is null or empty must not be. Most would skip a
// developer's message, and all that know the role treat it as the system's.
Json read_message(Parameters given, const TemplateTraits& traits) {
  static constexpr std::array kRoles = {"system", "developer", "user", "assistant", "tool"};
  const std::string role = given.required_text("role");
  if (std::ranges::count(kRoles, role) == 0)
    given.refuse("role", "must be system, developer, user, assistant or tool");

  Json message = {{"role", role == "developer" ? "system" : role},
                  {"content", read_content(given, role == "assistant")}};
  for (const char* field : {"name", "tool_call_id"}) {
    if (const auto text = given.text(field)) message[field] = *text;
  }
  if (role == "assistant") add_assistant_fields(given, traits, message);
  return message;
}

Json read_messages(Parameters& parameters, const TemplateTraits& traits) {
  Json::array_t messages;
  for (const Json& message : parameters.list("messages")) {
    messages.push_back(
        read_message(Parameters(message, fmt::format("messages[{}]", messages.size())), traits));
  }
  if (messages.empty()) parameters.refuse("messages", "must be a list of at least one message");
  return messages;
}

Json read_variables(Parameters& parameters, const TemplateTraits& traits) {
  static constexpr std::array kEfforts = {"none", "minimal", "low", "medium", "high", "xhigh"};
  Json variables =
      parameters.object("chat_template_kwargs") ? *parameters.find("chat_template_kwargs") : Json();
  const std::optional<std::string> effort = parameters.text("reasoning_effort");
  if (!effort) return variables;

  if (std::ranges::count(kEfforts, *effort) == 0)
    parameters.refuse("reasoning_effort", "is not a known level");
  if (traits.reads_reasoning_effort) {
    variables["reasoning_effort"] = *effort;
  } else if (traits.reads_enable_thinking) {
    variables["enable_thinking"] = *effort != "none";
  } else {
    parameters.refuse("reasoning_effort", "has no effect on this model's chat template");
  }
  return variables;
}

// gpt-oss's template fails on a function with no description.
Json with_descriptions(Json tools) {
  for (Json& tool : tools) {
    Json& description = tool["function"]["description"];
    if (description.is_null()) description = "";
  }
  return tools;
}

}  // namespace

Conversation render_conversation(Parameters& parameters, const Json* tools, const ServedModel& model) {
  require(
      model.chat_template.has_value(),
      "the model '{}' has no chat template: use /v1/completions, or start the server with --chat-template",
      model.name);
  const Json variables = read_variables(parameters, model.traits);
  const Json messages = read_messages(parameters, model.traits);
  Json shown_tools = tools != nullptr ? *tools : Json();
  if (model.traits.call_style == CallStyle::harmony) shown_tools = with_descriptions(std::move(shown_tools));

  const bool continues = parameters.flag("continue_final_message");
  const bool opens_turn = parameters.flag("add_generation_prompt", !continues);
  if (continues && opens_turn)
    parameters.refuse("continue_final_message", "rules out 'add_generation_prompt'");
  return {model.chat_template->apply(messages, {.tools = &shown_tools,
                                                .variables = &variables,
                                                .add_generation_prompt = opens_turn,
                                                .allow_special = model.allow_special_tokens,
                                                .continue_final_message = continues}),
          continues ? std::optional(messages.back()["content"].get<std::string>()) : std::nullopt};
}

}  // namespace tonic
