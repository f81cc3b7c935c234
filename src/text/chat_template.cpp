#include "text/chat_template.h"

#include <algorithm>
#include <limits>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/field.h"
#include "text/jinja/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/utf8.h"

namespace tonic {
namespace {

using jinja::Value;

// Every string and key carries `flag`.
Value to_value(const Json& json, char32_t flag) {
  if (json.is_string()) return jinja::from_utf8(json.get_ref<const std::string&>(), flag);
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, flag));
    return items;
  }
  if (json.is_object()) {
    jinja::Dict members;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      members.emplace_back(jinja::from_utf8(key, flag), to_value(value, flag));
    }
    return members;
  }
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_null()) return jinja::None{};
  const bool is_huge =
      json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max();
  return json.is_number_float() || is_huge ? Value(json.get<double>()) : Value(json.get<int64_t>());
}

// Some templates build a special token from the role, as in "<|" + role + "|>". The standard roles may take
// part.
Value messages_value(const Json& messages, char32_t flag) {
  constexpr std::u32string_view kRoles[] = {U"system", U"developer", U"user",   U"assistant",
                                            U"tool",   U"function",  U"ipython"};
  require(messages.is_array() && std::ranges::all_of(messages, &Json::is_object),
          "messages should be an array of objects");
  jinja::List list;
  for (const Json& message : messages) {
    jinja::Dict members = to_value(message, flag).as_dict();
    for (auto& [key, value] : members) {
      if (!jinja::equal(key.as_text(), U"role") || !value.is(Value::string)) continue;
      for (const std::u32string_view role : kRoles) {
        if (jinja::equal(value.as_text(), role)) value = role;
      }
    }
    list.emplace_back(std::move(members));
  }
  return list;
}

// tokenizer_config.json holds one template, or a list of named ones.
std::map<std::string, std::string> configured_templates(const Tokenizer::Files& files) {
  const auto file = files.find("tokenizer_config.json");
  if (file == files.end()) return {};
  const Json config = parse_json(file->second, file->first);
  const Field field = Field(config, file->first)["chat_template"];
  if (field.is_null()) return {};
  if (!field.is_array()) return {{"default", field.string()}};
  std::map<std::string, std::string> named;
  field.for_each([&](const Field& entry) { named[entry["name"].string()] = entry["template"].string(); });
  return named;
}

}  // namespace

struct ChatTemplate::Parts {
  Tokenizer tokenizer;
  jinja::Block program;
  std::optional<jinja::Block> tool_program;
};

std::optional<ChatTemplate> ChatTemplate::of(const Tokenizer& tokenizer) {
  const auto file = tokenizer.files().find("chat_template.jinja");
  const bool has_file = file != tokenizer.files().end();
  auto sources = has_file ? std::map<std::string, std::string>{{"default", file->second}}
                          : configured_templates(tokenizer.files());
  if (!sources.contains("default")) return std::nullopt;
  try {
    Parts parts{.tokenizer = tokenizer, .program = jinja::parse(sources["default"])};
    if (sources.contains("tool_use")) parts.tool_program = jinja::parse(sources["tool_use"]);
    return ChatTemplate(std::make_shared<const Parts>(std::move(parts)));
  } catch (const Error& error) {
    fail("{}, {}", has_file ? file->first : "tokenizer_config.json: chat_template", error.what());
  }
}

ChatPrompt ChatTemplate::apply(const Json& messages, const ChatOptions& options) const {
  const char32_t flag = options.allow_special ? 0 : jinja::kFromMessage;
  const bool has_tools = options.tools != nullptr && !options.tools->is_null();
  jinja::Variables variables = {{"messages", messages_value(messages, flag)},
                                {"tools", has_tools ? to_value(*options.tools, flag) : jinja::None{}},
                                {"add_generation_prompt", options.add_generation_prompt}};
  for (const auto& [name, token] : parts_->tokenizer.named_tokens())
    variables.emplace(name, jinja::from_utf8(token));
  if (options.variables != nullptr && !options.variables->is_null()) {
    require(options.variables->is_object(), "the chat template's variables should be an object");
    for (const auto& [name, value] : options.variables->get_ref<const Json::object_t&>()) {
      variables.emplace(name, to_value(value, flag));
    }
  }
  variables.emplace("documents", jinja::None{});

  jinja::Text rendered;
  try {
    const bool for_tools = has_tools && parts_->tool_program;
    rendered = jinja::render(for_tools ? *parts_->tool_program : parts_->program, std::move(variables));
  } catch (const jinja::Refusal&) {
    throw;
  } catch (const Error& error) {
    fail("the chat template failed at {}", error.what());
  }

  ChatPrompt prompt;
  std::vector<TextRange> plain;
  for (const char32_t element : rendered) {
    const int64_t begin = std::ssize(prompt.text);
    append_utf8(prompt.text, jinja::code_point(element));
    if ((element & jinja::kFromMessage) == 0) continue;
    if (plain.empty() || plain.back().end != begin) plain.push_back({begin, begin});
    plain.back().end = std::ssize(prompt.text);
  }
  prompt.ids = parts_->tokenizer.encode(prompt.text, {.add_special = false, .plain = plain});
  return prompt;
}

}  // namespace tonic
