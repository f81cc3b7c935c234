#include "server/served_model.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "grammar/vocabulary.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr std::string_view kProbeTools = R"([{"type": "function", "function": {
  "name": "probe", "description": "Probes.",
  "parameters": {"type": "object", "properties": {"depth": {"type": "integer", "description": "How far."}}}}}])";

constexpr std::string_view kProbeChat = R"([
  {"role": "user", "content": "Go."},
  {"role": "assistant", "content": "", "tool_calls": [
    {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"depth": 1}}}]}])";

// Empty if the template will not have it.
std::string render(const ChatTemplate& chat_template, const Json& messages, const ChatOptions& options) {
  try {
    return chat_template.apply(messages, options).text;
  } catch (const Error&) {
    return {};
  }
}

std::optional<CallStyle> style_of(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  const auto shows = [&](std::string_view call) { return text.find(call) != std::string::npos; };
  if (shows("to=functions.probe")) return CallStyle::harmony;
  if (shows(R"(<tool_call>{"name":"probe")")) return CallStyle::qwen;
  if (shows(R"({"name":"probe","parameters":{"depth")")) return CallStyle::llama;
  return std::nullopt;
}

}  // namespace

TemplateTraits probe(const ChatTemplate& chat_template) {
  const Json tools = parse_json(kProbeTools, "the probe's tools");
  const Json chat = parse_json(kProbeChat, "the probe's chat");
  const Json question = Json::array({chat.front()});
  const auto reads = [&](const char* variable, const Json& one, const Json& other) {
    const auto render_with = [&](const Json& value) {
      const Json variables = {{variable, value}};
      return render(chat_template, question, {.variables = &variables});
    };
    return render_with(one) != render_with(other);
  };
  return {
      .call_style = style_of(render(chat_template, chat, {.tools = &tools})),
      .shows_tools = render(chat_template, question, {.tools = &tools}).find("probe") != std::string::npos,
      .reads_reasoning_effort = reads("reasoning_effort", "low", "high"),
      .reads_enable_thinking = reads("enable_thinking", true, false)};
}

ServedModel::ServedModel(std::string served_name, Tokenizer model_tokenizer,
                         std::vector<int32_t> model_eos_ids, const TextOptions& options)
    : name(std::move(served_name)),
      tokenizer(std::move(model_tokenizer)),
      chat_template(ChatTemplate::of(tokenizer)),
      traits(chat_template ? probe(*chat_template) : TemplateTraits{}),
      eos_ids(std::move(model_eos_ids)),
      allow_special_tokens(options.allow_special_tokens) {
  require(find_invalid_utf8(name) == std::string::npos,
          "the model's name is not UTF-8: set --served-model-name");
  if (options.call_style) traits.call_style = options.call_style;
  if (traits.call_style != CallStyle::harmony) return;

  for (const char* token : {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"}) {
    require(tokenizer.is_special(tokenizer.find_token(token).value_or(-1)),
            "{} speaks harmony, but its tokenizer has no special token {}", name, token);
  }
  // <|end|> closes the reasoning as well, so it never ends a reply.
  std::erase(eos_ids, *tokenizer.find_token("<|end|>"));
  for (const char* token : {"<|call|>", "<|return|>"}) {
    const int32_t id = *tokenizer.find_token(token);
    if (std::ranges::count(eos_ids, id) == 0) eos_ids.push_back(id);
  }
}

std::shared_ptr<const Vocabulary> ServedModel::vocabulary(int64_t size) const {
  std::call_once(vocabulary_made_, [&] { vocabulary_ = Vocabulary::of(tokenizer, size); });
  return vocabulary_;
}

}  // namespace tonic
