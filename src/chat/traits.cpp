#include "chat/traits.h"

#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr std::string_view kProbeTools = R"([{"type": "function", "function": {
  "name": "probe", "description": "Probes.",
  "parameters": {"type": "object", "properties": {"depth": {"type": "integer", "description": "How far."}}}}}])";

constexpr std::string_view kProbeChat = R"([
  {"role": "user", "content": "Go."},
  {"role": "assistant", "content": "", "tool_calls": [
    {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"depth": 1}}}]}])";

constexpr std::string_view kProbeAnswer = "Quite so";
constexpr std::string_view kProbeThought = "Let me see";

// Empty if the template will not have it.
std::string try_to_render(const ChatTemplate& chat_template, const Json& messages,
                          const ChatOptions& options) try {
  return chat_template.apply(messages, options).text;
} catch (const Error&) {
  return {};
}

bool shows(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::optional<CallStyle> style_of(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  if (shows(text, "to=functions.probe")) return CallStyle::harmony;
  if (shows(text, R"(<tool_call>{"name":"probe")")) return CallStyle::qwen;
  if (shows(text, R"({"name":"probe","parameters":{"depth")")) return CallStyle::llama;
  return std::nullopt;
}

std::optional<int32_t> special_token_after_answer(const Tokenizer& tokenizer, std::string_view text) {
  const size_t answer = text.rfind(kProbeAnswer);
  if (answer == std::string_view::npos) return std::nullopt;
  for (const int32_t id : tokenizer.encode(text.substr(answer), {.add_special = false})) {
    if (tokenizer.is_special(id)) return id;
  }
  return std::nullopt;
}

}  // namespace

Reasoning reasoning_after(std::string_view prompt) {
  prompt = prompt.substr(0, prompt.find_last_not_of(" \n") + 1);
  if (prompt.ends_with(kThinkBegin)) return Reasoning::begun;
  return prompt.ends_with(kThinkEnd) ? Reasoning::over : Reasoning::possible;
}

TemplateTraits probe(const ChatTemplate& chat_template) {
  const Json tools = parse_json(kProbeTools, "the probe's tools");
  const Json chat = parse_json(kProbeChat, "the probe's chat");
  const Json question = Json::array({chat.front()});
  const auto reads = [&](const char* variable, const Json& one, const Json& other) {
    const auto render_with = [&](const Json& value) {
      const Json variables = {{variable, value}};
      return try_to_render(chat_template, question, {.variables = &variables});
    };
    return render_with(one) != render_with(other);
  };
  const auto answered = [&](const char* field, std::string_view text) {
    Json answer = {{"role", "assistant"}, {"content", kProbeAnswer}};
    answer[field] = text;
    return try_to_render(chat_template, Json::array({chat.front(), answer}),
                         {.add_generation_prompt = false});
  };

  TemplateTraits traits{
      .call_style = style_of(try_to_render(chat_template, chat, {.tools = &tools})),
      .shows_tools = shows(try_to_render(chat_template, question, {.tools = &tools}), "probe"),
      .reads_reasoning_effort = reads("reasoning_effort", "low", "high"),
      .reads_enable_thinking = reads("enable_thinking", true, false),
      .end_of_turn =
          special_token_after_answer(chat_template.tokenizer(), answered("content", kProbeAnswer))};
  for (const char* field : {"reasoning", "thinking", "reasoning_content"}) {
    if (shows(answered(field, kProbeThought), kProbeThought)) traits.reasoning_field = field;
  }
  const std::string stored =
      answered("content", fmt::format("{}{}{}{}", kThinkBegin, kProbeThought, kThinkEnd, kProbeAnswer));
  traits.knows_think_tags =
      reasoning_after(try_to_render(chat_template, question, {})) != Reasoning::possible ||
      (shows(stored, kProbeAnswer) && !shows(stored, kProbeThought));
  return traits;
}

}  // namespace tonic
