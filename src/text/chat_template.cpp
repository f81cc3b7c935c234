#include "text/chat_template.h"

#include <algorithm>
#include <limits>
#include <span>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/chat_answers.h"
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
jinja::List message_values(const Json& messages, char32_t flag, bool numbered) {
  constexpr std::u32string_view kRoles[] = {U"system", U"developer", U"user",   U"assistant",
                                            U"tool",   U"function",  U"ipython"};
  require(messages.is_array() && std::ranges::all_of(messages, &Json::is_object),
          "messages should be an array of objects");
  jinja::List list;
  for (const Json& message : messages) {
    const char32_t number = numbered ? jinja::message_flag(std::ssize(list) + 1) : 0;
    jinja::Dict members = to_value(message, flag | number).as_dict();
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

struct TemplateSource {
  std::string origin;
  std::string text;
};

// By name: "default" and perhaps "tool_use". They have files of their own, or else tokenizer_config.json
// holds one template or a list of named ones.
std::map<std::string, TemplateSource> template_sources(const Tokenizer::Files& files) {
  std::map<std::string, TemplateSource> named;
  for (const auto& [name, file] :
       {std::pair("default", "chat_template.jinja"), std::pair("tool_use", Tokenizer::kToolTemplateFile)}) {
    if (files.contains(file)) named[name] = {file, files.at(file)};
  }
  const auto file = files.find("tokenizer_config.json");
  if (named.contains("default") || file == files.end()) return named;

  const std::string origin = file->first + ": chat_template";
  const Json config = parse_json(file->second, file->first);
  const Field field = Field(config, file->first)["chat_template"];
  if (field.is_array()) {
    field.for_each([&](const Field& entry) {
      named[entry["name"].string()] = {origin, entry["template"].string()};
    });
  } else if (!field.is_null()) {
    named["default"] = {origin, field.string()};
  }
  return named;
}

jinja::Block parse_template(const TemplateSource& source) try {
  require(source.text.find_first_not_of(" \t\r\n") != std::string::npos, "the chat template is empty");
  return jinja::parse(source.text);
} catch (const Error& error) {
  fail("{}, {}", source.origin, error.what());
}

// A prompt's text, with the ranges that came from messages.
struct FlatText {
  explicit FlatText(jinja::TextView rendered) {
    for (const char32_t element : rendered) {
      const int64_t begin = std::ssize(text);
      append_utf8(text, jinja::code_point(element));
      if ((element & jinja::kFromMessage) == 0) continue;
      if (plain.empty() || plain.back().end != begin) plain.push_back({begin, begin});
      plain.back().end = std::ssize(text);
    }
  }

  std::string text;
  std::vector<TextRange> plain;
};

// Turns ascending indices of characters into offsets of bytes.
void to_byte_offsets(std::string_view text, std::span<int64_t> places) {
  std::string_view rest = text;
  int64_t characters = 0;
  for (int64_t& place : places) {
    for (; characters < place; ++characters) pop_front_char(rest);
    place = std::ssize(text) - std::ssize(rest);
  }
}

// Marks the end of a message that is to be continued. A template that trims the message takes the space.
constexpr std::u32string_view kEndMark = U"\uFDD0end of the last message\uFDD0 ";

void mark_end(jinja::List& messages) {
  jinja::Dict members = messages.empty() ? jinja::Dict() : messages.back().as_dict();
  const auto content = std::ranges::find_if(members, [](const auto& member) {
    return jinja::equal(member.first.as_text(), U"content") && member.second.is(Value::string);
  });
  require(content != members.end(), "there is no last message with content to continue");
  content->second = jinja::Text(content->second.as_text()).append(kEndMark);
  messages.back() = std::move(members);
}

void cut_at_mark(jinja::Text& rendered) {
  const size_t found = rendered.rfind(kEndMark.substr(0, kEndMark.size() - 1));
  require(found != jinja::Text::npos, "the chat template leaves out the message that is to be continued");
  const bool trims = !jinja::TextView(rendered).substr(found).starts_with(kEndMark);
  rendered.resize(found);
  while (trims && !rendered.empty() && jinja::is_space(rendered.back())) rendered.pop_back();
}

Value fixed_date(const jinja::Arguments& arguments) {
  return jinja::format_time({.tm_mday = 1, .tm_year = 2025 - 1900, .tm_wday = 3}, arguments);
}

}  // namespace

struct ChatTemplate::Parts {
  // All but `messages` and `add_generation_prompt`.
  jinja::Variables variables(const ChatOptions& options, char32_t flag) const {
    jinja::Variables all = {
        {"tools", options.tools != nullptr ? to_value(*options.tools, flag) : jinja::None{}}};
    for (const auto& [name, token] : tokenizer.named_tokens()) all.emplace(name, jinja::from_utf8(token));
    if (options.variables != nullptr && !options.variables->is_null()) {
      require(options.variables->is_object(), "the chat template's variables should be an object");
      for (const auto& [name, value] : options.variables->get_ref<const Json::object_t&>()) {
        all.emplace(name, to_value(value, flag));
      }
    }
    all.emplace("documents", jinja::None{});
    return all;
  }

  jinja::Text render(jinja::List messages, bool add_generation_prompt, jinja::Variables all) const try {
    const bool for_tools = !all["tools"].is(Value::none) && tool_program;
    all["messages"] = std::move(messages);
    all["add_generation_prompt"] = add_generation_prompt;
    return jinja::render(for_tools ? *tool_program : program, std::move(all));
  } catch (const jinja::Refusal&) {
    throw;
  } catch (const Error& error) {
    fail("the chat template failed at {}", error.what());
  }

  Tokenizer tokenizer;
  jinja::Block program;
  std::optional<jinja::Block> tool_program;
};

std::optional<ChatTemplate> ChatTemplate::of(const Tokenizer& tokenizer) {
  const auto sources = template_sources(tokenizer.files());
  if (!sources.contains("default")) return std::nullopt;
  Parts parts{.tokenizer = tokenizer, .program = parse_template(sources.at("default"))};
  if (sources.contains("tool_use")) parts.tool_program = parse_template(sources.at("tool_use"));
  return ChatTemplate(std::make_shared<const Parts>(std::move(parts)));
}

ChatPrompt ChatTemplate::apply(const Json& messages, const ChatOptions& options) const {
  const char32_t flag = options.allow_special ? 0 : jinja::kFromMessage;
  jinja::List list = message_values(messages, flag, /*numbered=*/false);
  if (options.continue_final_message) mark_end(list);
  jinja::Text rendered =
      parts_->render(std::move(list), options.add_generation_prompt, parts_->variables(options, flag));
  if (options.continue_final_message) cut_at_mark(rendered);
  FlatText flat(rendered);
  std::vector<int32_t> ids = parts_->tokenizer.encode(flat.text, {.add_special = false, .plain = flat.plain});
  return {std::move(flat.text), std::move(ids)};
}

ChatExample ChatTemplate::example(const Json& messages, const Json* tools) const {
  require(messages.size() <= jinja::kMaxMessageNumber, "the chat has more than {} messages",
          jinja::kMaxMessageNumber);
  const jinja::List list = message_values(messages, jinja::kFromMessage, /*numbered=*/true);
  jinja::Variables variables = parts_->variables({.tools = tools}, jinja::kFromMessage);
  variables["strftime_now"] = Value(jinja::Function(fixed_date));
  const auto render = [&](int count, bool add_generation_prompt) {
    return parts_->render({list.begin(), list.begin() + count}, add_generation_prompt, variables);
  };
  const int count = static_cast<int>(list.size());
  const jinja::Text whole = render(count, false);

  ChatExample example;
  std::vector<int64_t> places;
  for (int index = 0; index < count; ++index) {
    if (!messages[index].contains("role") || messages[index]["role"] != "assistant") continue;
    const AnswerPlaces found = find_answer(whole, index + 1, index > 0 ? render(index, true) : jinja::Text(),
                                           index + 1 < count ? render(index + 1, false) : whole);
    // An empty message has no text to bound the answer before it.
    for (auto place = places.rbegin(); place != places.rend() && *place > found.begin; ++place) {
      *place = found.begin;
    }
    places.insert(places.end(), {found.begin, found.message_end, found.closing_end, found.limit});
    example.answers.push_back({.message = index});
  }

  const Tokenizer& tokenizer = parts_->tokenizer;
  const FlatText flat(whole);
  to_byte_offsets(flat.text, places);
  example.ids = tokenizer.encode(flat.text, {.add_special = false, .plain = flat.plain, .places = places});

  auto place = places.begin();
  for (ChatExample::Answer& answer : example.answers) {
    const AnswerPlaces tokens{*place++, *place++, *place++, *place++};
    int64_t stop = tokens.message_end;
    while (stop < tokens.limit && !tokenizer.is_special(example.ids[stop])) ++stop;
    answer.begin = tokens.begin;
    answer.end = stop < tokens.limit ? stop + 1 : tokens.closing_end;
    if (stop == tokens.limit && answer.message + 1 == count && tokenizer.eos_id()) {
      example.ids.push_back(*tokenizer.eos_id());
      answer.end = std::ssize(example.ids);
    }
  }
  return example;
}

}  // namespace tonic
