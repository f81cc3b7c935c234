#include "chat/conversation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "chat/fitting.h"
#include "core/error.h"

namespace tonic {
namespace {

// Data sets may leave the type out, or spell it "input_text" and "output_text".
bool is_text_part(const Json& part) {
  if (!part.contains("text") || !part.at("text").is_string()) return false;
  const Json type = part.value("type", Json());
  return type.is_null() || type == "text" || type == "input_text" || type == "output_text";
}

// Templates expect a string, so parts are joined by new lines, as vLLM does.
std::string read_content(Parameters& message, bool may_be_absent) {
  const Json* content = message.find("content");
  if (content == nullptr && may_be_absent) return {};
  if (content != nullptr && content->is_string()) return *content;
  if (content == nullptr || !content->is_array()) {
    message.refuse("content", "must be a string or a list of text parts");
  }
  std::string text;
  for (const char* separator = ""; const Json& part : *content) {
    if (!is_text_part(part))
      message.refuse("content", R"(may hold only parts like {"type": "text", "text": "..."})");
    text += std::exchange(separator, "\n");
    text += part.at("text").get_ref<const std::string&>();
  }
  return text;
}

const Json kNull;

const Json& member_or_null(const Json& object, const std::string& name) {
  return object.contains(name) ? object[name] : kNull;
}

// An object that has been through an Arrow table has the keys of all the other rows, as nulls. In a schema,
// only two keywords can mean a null.
void drop_padding_from_schema(Json& schema, bool names_properties = false) {
  if (schema.is_object()) {
    Json::object_t kept;
    kept.reserve(schema.size());
    for (auto& [name, value] : schema.get_ref<Json::object_t&>()) {
      const bool is_value = !names_properties && (name == "default" || name == "const");
      if (!is_value) drop_padding_from_schema(value, !names_properties && name == "properties");
      if (is_value || !value.is_null()) kept.emplace_back(name, std::move(value));
    }
    schema = std::move(kept);
  } else if (schema.is_array()) {
    for (Json& item : schema) drop_padding_from_schema(item);
  }
}

bool allows_null(const Json& schema) {
  const auto lists = [&](const char* keyword, const auto& is_wanted) {
    const Json& list = member_or_null(schema, keyword);
    return std::any_of(list.begin(), list.end(), is_wanted);
  };
  return member_or_null(schema, "nullable") == true ||
         lists("type", [](const Json& type) { return type == "null"; }) || lists("anyOf", allows_null) ||
         lists("oneOf", allows_null);
}

// In a call's arguments, a null is padding unless the tool's schema allows it there.
void drop_padding_from_arguments(Json& value, const Json& schema) {
  if (value.is_object()) {
    Json::object_t kept;
    kept.reserve(value.size());
    for (auto& [name, member] : value.get_ref<Json::object_t&>()) {
      const Json& property = member_or_null(member_or_null(schema, "properties"), name);
      drop_padding_from_arguments(member, property);
      if (!member.is_null() || allows_null(property)) kept.emplace_back(name, std::move(member));
    }
    value = std::move(kept);
  } else if (value.is_array()) {
    for (Json& item : value) drop_padding_from_arguments(item, member_or_null(schema, "items"));
  }
}

const Json& schema_of_arguments(const Json& tools, const std::string& name) {
  for (const Json& tool : tools) {
    if (member_or_null(tool["function"], "name") == name)
      return member_or_null(tool["function"], "parameters");
  }
  return kNull;
}

// The API carries arguments as JSON text, and templates take them as an object. Text that is not JSON, such
// as that of a call which was cut short, stays as it is.
Json read_arguments(Parameters& function, const Json& tools) {
  const Json* value = function.find("arguments");
  if (value == nullptr || *value == "") return Json::object();
  if (!value->is_string()) {
    Json arguments = *value;
    drop_padding_from_arguments(arguments, schema_of_arguments(tools, function.required_text("name")));
    return arguments;
  }
  try {
    return parse_json(value->get_ref<const std::string&>(), "the arguments");
  } catch (const Error&) {
    return *value;
  }
}

Json::array_t read_calls(Parameters& message, const Json& tools) {
  Json::array_t calls;
  for (const Json& entry : message.list("tool_calls")) {
    Parameters call(entry, fmt::format("{}[{}]", message.path_of("tool_calls"), calls.size()));
    Parameters function = call.required_object("function");
    calls.push_back(
        {{"id", call.text("id").value_or("")},
         {"type", "function"},
         {"function",
          {{"name", function.required_text("name")}, {"arguments", read_arguments(function, tools)}}}});
  }
  return calls;
}

std::string read_reasoning(Parameters& message) {
  for (const char* field : {"reasoning_content", "reasoning", "thinking"}) {
    if (std::string text = message.text(field).value_or(""); !text.empty()) return text;
  }
  return {};
}

void add_assistant_fields(Parameters& given, const Json& tools, const TemplateTraits& traits, Json& message) {
  const bool harmony = traits.markup.is_harmony();
  for (const char* field : {"function_call", "audio"}) {
    if (given.find(field) != nullptr) given.refuse(field, "is not supported");
  }
  Json::array_t calls = read_calls(given, tools);

  // Beside a call, gpt-oss's template takes content or reasoning but not both.
  const std::string reasoning = read_reasoning(given);
  if (!reasoning.empty() && !(harmony && !calls.empty() && message["content"] != "")) {
    message[traits.reasoning_field] = reasoning;
  }

  if (!calls.empty()) message["tool_calls"] = std::move(calls);
}

// Templates test whether a field is there, so one that is null or empty must not be. Most would skip a
// developer's message, and all that know the role treat it as the system's.
Json read_message(Parameters given, const Json& tools, const TemplateTraits& traits) {
  static constexpr std::array kRoles = {"system", "developer", "user", "assistant", "tool"};
  const std::string role = given.required_text("role");
  if (std::ranges::count(kRoles, role) == 0)
    given.refuse("role", "must be system, developer, user, assistant or tool");

  Json message = {{"role", role == "developer" ? "system" : role},
                  {"content", read_content(given, role == "assistant")}};
  for (const char* field : {"name", "tool_call_id"}) {
    if (const auto text = given.text(field)) message[field] = *text;
  }
  if (role == "assistant") add_assistant_fields(given, tools, traits, message);
  return message;
}

Json read_messages(Parameters& parameters, const Json& tools, const TemplateTraits& traits) {
  Json::array_t messages;
  for (const Json& message : parameters.list("messages")) {
    messages.push_back(
        read_message(Parameters(message, fmt::format("messages[{}]", messages.size())), tools, traits));
  }
  if (messages.empty()) parameters.refuse("messages", "must be a list of at least one message");
  return messages;
}

// A level of effort that the template refuses becomes the next higher that it takes, or else its highest.
Json read_variables(Parameters& parameters, const TemplateTraits& traits) {
  Json variables =
      parameters.object("chat_template_kwargs") ? *parameters.find("chat_template_kwargs") : Json();
  const std::optional<std::string> effort = parameters.text("reasoning_effort");
  if (!effort) return variables;

  const size_t level = std::ranges::find(kReasoningEfforts, *effort) - kReasoningEfforts.begin();
  if (level == kReasoningEfforts.size()) parameters.refuse("reasoning_effort", "is not a known level");
  const auto at_least = std::ranges::lower_bound(traits.efforts, level);
  const bool is_taken = at_least != traits.efforts.end() && *at_least == level;
  if (!traits.efforts.empty())
    variables["reasoning_effort"] =
        kReasoningEfforts[at_least != traits.efforts.end() ? *at_least : traits.efforts.back()];
  if (!is_taken && traits.reads_enable_thinking) variables["enable_thinking"] = *effort != "none";
  return variables;
}

Json read_shown_tools(Parameters& parameters, const TemplateTraits& traits) {
  Json tools;
  for (const Json& given : parameters.list("tools")) {
    Parameters(given, fmt::format("tools[{}]", tools.size())).required_object("function");
    Json tool = given;
    drop_padding_from_schema(tool);
    if (!traits.takes.bare_tools) {
      tool["function"].emplace("description", "");
      tool["function"].emplace("parameters", Json{{"type", "object"}, {"properties", Json::object()}});
    }
    tools.push_back(std::move(tool));
  }
  const Json* choice = parameters.find("tool_choice");
  return choice != nullptr && *choice == "none" ? Json() : std::move(tools);
}

}  // namespace

Conversation read_conversation(Parameters& parameters, const TemplateTraits& traits) {
  Conversation conversation{.tools = read_shown_tools(parameters, traits),
                            .variables = read_variables(parameters, traits)};
  conversation.messages = read_messages(parameters, conversation.tools, traits);
  fit_to_template(conversation, traits);
  return conversation;
}

}  // namespace tonic
