#include "chat/markup.h"

#include <algorithm>
#include <cctype>

#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace tonic {

std::string CallFormat::spell(std::string_view name, std::string_view arguments) const {
  const std::string head = with_slot_filled(with_slot_filled(first, kWordSlot, "0"), kNameSlot, name);
  if (syntax == Syntax::json) return fmt::format("{}{}{}", head, arguments, last);
  return fmt::format(R"({}{{"{}": {}, "{}": {}}}{})", head, name_key, Json(name).dump(), arguments_key,
                     arguments, last);
}

bool CallFormat::uses(std::string_view token) const {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{first, next, last, text_member.before, text_member.after},
      [&](std::string_view markup) { return markup.find(token) != std::string_view::npos; });
}

CallFormat hermes_calls() {
  return {.marker = "<tool_call>",
          .first = "<tool_call>\n",
          .next = "\n</tool_call>\n<tool_call>\n",
          .last = "\n</tool_call>",
          .arguments_key = "arguments"};
}

CallFormat granite_calls() {
  return {.marker = "<|tool_call|>",
          .first = "<|tool_call|>[",
          .next = ", ",
          .last = "]",
          .arguments_key = "arguments"};
}

CallFormat llama_calls() { return {}; }
CallFormat harmony_calls() { return {.syntax = CallFormat::Syntax::harmony}; }
CallFormat plain_calls() { return {.marker = R"({"name")"}; }

Reasoning ReasoningTags::after(std::string_view prompt) const {
  prompt = without_layout(prompt);
  if (prompt.ends_with(begin)) return Reasoning::begun;
  return prompt.ends_with(end) ? Reasoning::over : Reasoning::possible;
}

Reasoning ReasoningTags::within(std::string_view answer) const {
  const auto has = [&](const std::string& tag) { return answer.find(tag) != std::string_view::npos; };
  return has(begin) && !has(end) ? Reasoning::begun : Reasoning::over;
}

bool is_in_name(unsigned char character) {
  return std::isalnum(character) != 0 || character == '_' || character == '-' || character == '.';
}

std::string_view without_layout(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kLayout), text.size()));
  return text.substr(0, text.find_last_not_of(kLayout) + 1);
}

std::string with_slot_filled(std::string markup, char slot, std::string_view text) {
  boost::replace_all(markup, std::string{slot}, text);
  return markup;
}

}  // namespace tonic
