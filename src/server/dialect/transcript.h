#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include "core/json.h"

namespace tonic {

// Gathers the messages of Chat Completions from an API that lists the parts of an assistant's turn one by
// one.
class Transcript {
 public:
  void add_message(const std::string& role, std::string text);
  void add_result(const std::string& call_id, std::string text);

  // These add to the assistant's turn that is under way, or begin one.
  void add_reasoning(const std::string& text);
  void add_text(const std::string& text);
  void add_call(const std::string& id, const std::string& name, std::string arguments);

  // The assistant's next part begins another turn, unless this one has calls that wait for their results.
  void end_turn();

  bool has_spoken() const;  // Whether the turn under way has text.
  Json::array_t& messages() { return messages_; }

 private:
  Json& turn();

  Json::array_t messages_;
  bool is_open_ = false;  // The last message is a turn that is under way.
};

}  // namespace tonic
