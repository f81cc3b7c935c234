#pragma once

// How a model marks up its calls and its reasoning, as far as its chat template shows.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tonic {

class ChatTemplate;

// How a model writes its calls. All but harmony may first reason between <think> and </think>.
enum class CallStyle : uint8_t {
  qwen,     // <tool_call>{"name": NAME, "arguments": {...}}</tool_call>, anywhere in the answer
  llama,    // {"name": NAME, "parameters": {...}}, in place of an answer
  harmony,  // <|channel|>commentary to=functions.NAME<|message|>{...}, with reasoning on its own channel
};

constexpr std::string_view kThinkBegin = "<think>";
constexpr std::string_view kThinkEnd = "</think>";
constexpr std::string_view kCallBegin = "<tool_call>";
constexpr std::string_view kCallEnd = "</tool_call>";

// What the prompt's last words say about reasoning.
enum class Reasoning : uint8_t { possible, begun, over };

// A template may open the reasoning for the model, or close it to turn it off.
Reasoning reasoning_after(std::string_view prompt);

// What a chat template does with the parts of a conversation that not every template knows.
struct TemplateTraits {
  std::optional<CallStyle> call_style;  // None if it writes no calls, or writes them in some other way.
  bool shows_tools = false;
  bool reads_reasoning_effort = false;
  bool reads_enable_thinking = false;

  std::string reasoning_field = "reasoning_content";  // Where it looks for a message's reasoning.
  bool knows_think_tags = false;                      // It writes them, or cuts them out of stored answers.

  std::optional<int32_t> end_of_turn;  // The special token that it writes after a plain answer.
};

// Finds them out by rendering a few conversations.
TemplateTraits probe(const ChatTemplate& chat_template);

}  // namespace tonic
