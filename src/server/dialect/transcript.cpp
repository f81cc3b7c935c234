#include "server/dialect/transcript.h"

#include <utility>

#include "core/interruption.h"

namespace tonic {

void Transcript::add_message(const std::string& role, std::string text) {
  interruption_point();
  messages_.push_back({{"role", role}, {"content", std::move(text)}});
  is_open_ = false;
}

void Transcript::add_result(const std::string& call_id, std::string text) {
  add_message("tool", std::move(text));
  messages_.back()["tool_call_id"] = call_id;
}

void Transcript::add_reasoning(const std::string& text) {
  if (text.empty()) return;
  turn().emplace("reasoning_content", "").first->get_ref<std::string&>() += text;
}

void Transcript::add_text(const std::string& text) { turn()["content"].get_ref<std::string&>() += text; }

void Transcript::add_call(const std::string& id, const std::string& name, std::string arguments) {
  turn()["tool_calls"].push_back(
      {{"id", id}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
}

void Transcript::end_turn() { is_open_ = is_open_ && messages_.back().contains("tool_calls"); }

bool Transcript::has_spoken() const {
  return is_open_ && !messages_.back()["content"].get_ref<const std::string&>().empty();
}

Json& Transcript::turn() {
  if (!is_open_) add_message("assistant", "");
  is_open_ = true;
  return messages_.back();
}

}  // namespace tonic
