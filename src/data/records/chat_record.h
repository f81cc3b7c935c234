#pragma once

// From the ways in which data sets write a conversation to the one in which the OpenAI API does. From there
// on the trainer reads it as the server does (chat/conversation.h).

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

struct Conversation;
struct TemplateTraits;

struct ChatRecord {
  // Two plain strings, which are joined as they are and see no chat template.
  struct Completion {
    std::string prompt;
    std::string text;
    bool is_trained = true;
  };

  // From the text of a Record of that kind. Throws if it is broken.
  explicit ChatRecord(std::string_view json);

  // Unless it is a completion. An effort of reasoning that means nothing to the template is passed over.
  Conversation conversation(const TemplateTraits& traits) const;

  std::optional<Completion> completion;

  // Otherwise:
  std::shared_ptr<Json> request;  // With `messages`, and whatever else bears on the prompt.
  std::vector<bool> is_trained;   // For each message.

  std::set<std::string> left_out;  // The fields that had values but have no place.
};

// Gives a request those of DataSpec::template_variables that it does not set itself.
void add_template_variables(const std::string& variables, Json& request);

// Whether a text, such as a table's cell, is a list of messages in JSON or as Python prints it.
bool spells_messages(std::string_view text);

// All that is said in a chat record, a line a message. Nothing, if it is broken.
std::string chat_text(std::string_view json);

}  // namespace tonic
