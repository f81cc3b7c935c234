#include "data/chat_record.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/data_file.h"
#include "data/excerpt.h"
#include "text/content_parts.h"

namespace tonic {
namespace {

// Templates expect the arguments as an object, and would quote a string again.
void unquote_arguments(Json& call) {
  Json& function = call.contains("function") ? call["function"] : call;
  if (!function.contains("arguments") || !function["arguments"].is_string()) return;
  function["arguments"] =
      parse_json(function["arguments"].get_ref<const std::string&>(), "a call's arguments");
}

void normalize(Json& message, size_t number) {
  require(message.contains("role") && message["role"].is_string(), R"(message {} has no "role")", number);
  std::string role = lower_case(message["role"]);
  std::erase(role, ' ');
  // Most templates write any role, so an answer under another name would silently go untrained.
  constexpr std::string_view kRoles[] = {"system", "developer", "user",    "assistant",
                                         "tool",   "ipython",   "function"};
  require(std::ranges::count(kRoles, role) > 0, "message {} has the role {}, which is none of {}", number,
          message["role"].dump(), fmt::join(kRoles, ", "));
  message["role"] = role == "developer" ? "system" : role;  // As the server renders it.
  // Some templates ask only whether the key is there.
  if (message.contains("tool_calls") && message["tool_calls"].empty()) message.erase("tool_calls");
  const bool has_calls = message.contains("tool_calls");
  if (has_calls) std::ranges::for_each(message["tool_calls"], unquote_arguments);

  Json& content = message["content"];
  if (content.is_array()) {
    const std::optional<std::string> text = join_text_parts(content);
    require(text.has_value(), "message {} has a part that is not text", number);
    content = *text;
  }
  if (content.is_null() && has_calls) content = "";
  require(content.is_string(), R"(message {} has no text as its "content")", number);
}

Json read_chat(std::string_view json) {
  Json chat = parse_json(json, "the chat");
  size_t number = 0;
  for (Json& message : chat["messages"]) normalize(message, ++number);
  // A table cannot hold schemas of different shapes, so data sets keep them as text.
  if (Json& tools = chat["tools"]; tools.is_string()) {
    const std::string text = tools;
    tools = text.empty() ? Json() : parse_json(text, R"("tools")");
  }
  return chat;
}

// A template that knows no tools drops calls without a word, which would teach the model to say nothing.
void require_calls_written(const Json& message, const std::string& answer) {
  for (const Json& call : message["tool_calls"]) {
    const Json& function = call.contains("function") ? call["function"] : call;
    require(function.contains("name") && function["name"].is_string(), R"(a tool call has no "name")");
    require(answer.find(function["name"].get_ref<const std::string&>()) != std::string::npos,
            "the model's chat template does not write the call of {}", function["name"].dump());
  }
}

}  // namespace

ChatTokens encode_chat(const ChatTemplate& chat, const Tokenizer& tokenizer, std::string_view json) {
  const Json record = read_chat(json);
  const Json& messages = record["messages"];
  if (messages.empty()) return {};
  ChatExample example = chat.example(messages, record["tools"].empty() ? nullptr : &record["tools"]);

  std::vector<int32_t> targets(std::max<size_t>(example.ids.size(), 1) - 1, kNoTarget);
  for (const ChatExample::Answer& answer : example.answers) {
    const Json& message = messages[answer.message];
    if (message.contains("weight") && message["weight"] == 0) continue;
    if (message.contains("tool_calls")) {
      require_calls_written(
          message, tokenizer.decode(std::span(example.ids).subspan(answer.begin, answer.end - answer.begin)));
    }
    for (int64_t at = std::max<int64_t>(answer.begin, 1); at < answer.end; ++at)
      targets[at - 1] = example.ids[at];
  }
  return {std::move(example.ids), std::move(targets)};
}

std::string chat_text(std::string_view json) {
  std::string text;
  const Json chat = parse_json(json, "the chat");
  for (const Json& message : chat["messages"]) {
    if (!message.contains("content")) continue;
    const Json& content = message["content"];
    if (content.is_string()) text += content.get_ref<const std::string&>() + '\n';
    if (content.is_array()) text += join_text_parts(content).value_or("") + '\n';
  }
  return text;
}

}  // namespace tonic
