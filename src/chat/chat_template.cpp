#include "chat/chat_template.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "chat/flagged_text.h"
#include "chat/jinja/builtins.h"
#include "core/error.h"
#include "text/field.h"

namespace tonic {
namespace {

using jinja::Value;

constexpr const char* kTemplateFile = "chat_template.jinja";

struct TemplateSource {
  std::string origin;
  std::string text;
};

// By name: "default" and perhaps "tool_use". They have files of their own, or else tokenizer_config.json
// holds one template or a list of named ones.
std::map<std::string, TemplateSource> template_sources(const Tokenizer::Files& files) {
  std::map<std::string, TemplateSource> named;
  for (const auto& [name, file] :
       {std::pair("default", kTemplateFile), std::pair("tool_use", Tokenizer::kToolTemplateFile)}) {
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

std::shared_ptr<const jinja::Block> parse_template(const TemplateSource& source) try {
  require(source.text.find_first_not_of(" \t\r\n") != std::string::npos, "the chat template is empty");
  return std::make_shared<const jinja::Block>(jinja::parse(source.text));
} catch (const Error& error) {
  fail("{}, {}", source.origin, error.what());
}

char32_t flags_for(const ChatOptions& options) { return options.allow_special ? 0 : jinja::kPlain; }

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

}  // namespace

std::optional<ChatTemplate> ChatTemplate::of(const Tokenizer& tokenizer) {
  const auto sources = template_sources(tokenizer.files());
  if (!sources.contains("default")) return std::nullopt;
  ChatTemplate result(tokenizer);
  result.program_ = parse_template(sources.at("default"));
  if (sources.contains("tool_use")) result.tool_program_ = parse_template(sources.at("tool_use"));
  return result;
}

ChatPrompt ChatTemplate::apply(const Json& messages, const ChatOptions& options) const {
  require(messages.is_array() && std::ranges::all_of(messages, &Json::is_object),
          "messages should be an array of objects");
  jinja::List list;
  for (const Json& message : messages) list.push_back(message_value(message, flags_for(options)));
  if (options.continue_final_message) mark_end(list);
  jinja::Text rendered = render(std::move(list), options.add_generation_prompt, variables(options));
  if (options.continue_final_message) cut_at_mark(rendered);
  FlatText flat(rendered);
  std::vector<int32_t> ids = flat.encode(tokenizer(), options.max_tokens);
  return {std::move(flat.text), std::move(ids)};
}

jinja::Variables ChatTemplate::variables(const ChatOptions& options) const {
  const char32_t flags = flags_for(options);
  jinja::Variables all = {
      {"tools", options.tools != nullptr ? to_value(*options.tools, flags) : jinja::None{}}};
  for (const auto& [name, token] : tokenizer().named_tokens()) all.emplace(name, jinja::from_utf8(token));
  if (options.variables != nullptr && !options.variables->is_null()) {
    require(options.variables->is_object(), "the chat template's variables should be an object");
    for (const auto& [name, value] : options.variables->get_ref<const Json::object_t&>()) {
      all.emplace(name, to_value(value, flags));
    }
  }
  all.emplace("documents", jinja::None{});
  return all;
}

jinja::Text ChatTemplate::render(jinja::List messages, bool add_generation_prompt,
                                 jinja::Variables variables) const try {
  const bool for_tools = !variables["tools"].is(Value::none) && tool_program_;
  variables["messages"] = std::move(messages);
  variables["add_generation_prompt"] = add_generation_prompt;
  return jinja::render(for_tools ? *tool_program_ : *program_, std::move(variables));
} catch (const jinja::Refusal&) {
  throw;
} catch (const Error& error) {
  fail("the chat template failed at {}", error.what());
}

Tokenizer with_chat_template(const Tokenizer& tokenizer, const Path& file) {
  if (file.empty()) return tokenizer;
  Tokenizer::Files files = tokenizer.files();
  files[kTemplateFile] = read_text(file);
  parse_template({file, files[kTemplateFile]});  // So that a fault is reported under the file's own name.
  files.erase(Tokenizer::kToolTemplateFile);
  return Tokenizer(std::move(files));
}

std::map<std::string, std::string> chat_template_texts(const Tokenizer& tokenizer) {
  std::map<std::string, std::string> texts;
  for (const auto& [name, source] : template_sources(tokenizer.files())) texts[name] = source.text;
  return texts;
}

}  // namespace tonic
