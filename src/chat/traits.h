#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/markup.h"

namespace tonic {

class ChatTemplate;

constexpr auto kReasoningEfforts =
    std::to_array<std::string_view>({"none", "minimal", "low", "medium", "high", "xhigh", "max"});

// What a chat template does with the parts of a conversation that not every template knows.
struct TemplateTraits {
  Markup markup;
  bool shows_tools = false;
  bool writes_calls = false;  // In the markup's format.
  bool wants_arguments_as_text = false;

  // Whether it takes each of these, rather than refuse it or leave it out.
  struct Tolerance {
    bool system_message = true;
    bool later_system_messages = true;
    bool consecutive_questions = true;
    bool consecutive_answers = true;
    bool question_after_result = true;
    bool several_calls = true;
    bool any_call_id = true;    // Otherwise it wants nine letters and digits, as Mistral's do.
    bool cut_arguments = true;  // Text that is no JSON object, as of a call that was cut short.
    bool results = true;
    bool bare_tools = true;  // With no description or parameters.
  } takes;

  std::vector<size_t> efforts;  // The indices of the levels that it takes. None if it reads none.
  bool reads_enable_thinking = false;
  std::string reasoning_field = "reasoning_content";  // Where it looks for a message's reasoning.
  bool knows_think_tags = false;  // It writes <think> tags, or cuts them out of stored answers.

  std::optional<int32_t> end_of_turn;  // The special token that it writes after a plain answer.
};

// Finds them out by rendering a few conversations.
TemplateTraits probe(const ChatTemplate& chat_template);

}  // namespace tonic
