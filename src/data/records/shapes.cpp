#include "data/records/shapes.h"

#include <algorithm>
#include <array>

#include "data/files/data_file.h"

namespace tonic {
namespace {

using enum FieldRole;

// In the order of FieldRole. A worked solution counts before a bare answer.
constexpr std::array<std::string_view, 4> kNames[kFieldRoles] = {
    {"input_ids"},
    {"labels"},
    {"attention_mask"},
    {"completion_mask", "loss_mask"},
    {"assistant_masks", "assistant_mask"},
    {"messages", "conversations", "conversation"},
    {"prompt"},
    {"completion"},
    {"instruction"},
    {"question", "query", "problem"},
    {"input", "context"},
    {"output", "response", "solution", "answer"},
    {"chosen"},
    {"rejected"},
    {"reasoning", "reasoning_content", "thinking"},
    {"history"},
    {"system", "system_prompt", "system_message"},
    {"tools"},
    {"functions"},
    {"tool_choice"},
    {"chat_template_kwargs"},
    {"reasoning_effort"},
    {"label"},
    {"text"},
    {""},
};

constexpr FieldRoles kMasks = {labels, attention_mask, completion_mask, assistant_masks};
constexpr FieldRoles kExchange =
    kChatSettings | FieldRoles{prompt, instruction, question, input, answer, completion, reasoning, history};

// Alpaca's "text" repeats its other fields, but one beside a question is more often the passage asked about.
constexpr RecordShape kShapes[] = {
    {"", {document}, {}, FieldRoles{document} | kMasks | kChatSettings},
    {"token ids", {input_ids}, {}, FieldRoles{input_ids} | kMasks},
    {"messages", {messages}, {}, FieldRoles{messages, answer, chosen} | kChatSettings},
    {"prompt/completion", {prompt}, {completion}, FieldRoles{prompt, completion} | kChatSettings},
    {"Alpaca", {instruction}, {answer, completion}, kExchange},
    {"text", {text}, {}, {text}},
    {"question/answer", {question, prompt, input}, {answer, completion}, kExchange},
};

constexpr RecordShape kPreferenceShapes[] = {
    {"preferences",
     {chosen},
     {rejected},
     FieldRoles{messages, prompt, instruction, question, input, history, chosen, rejected} | kChatSettings},
};

}  // namespace

std::string_view name_of(FieldRole role) { return kNames[static_cast<int>(role)].front(); }

std::optional<RoleMatch> role_named(std::string_view name) {
  for (int role = 0; role < kFieldRoles && !name.empty(); ++role) {
    const auto* found = std::ranges::find(kNames[role], name);
    if (found != kNames[role].end())
      return RoleMatch{static_cast<FieldRole>(role), static_cast<int>(found - kNames[role].begin())};
  }
  return std::nullopt;
}

std::span<const RecordShape> shapes_for(RecordForm form) {
  if (form == RecordForm::preference) return kPreferenceShapes;
  return kShapes;
}

bool FieldNames::knows(const std::string& name) const {
  const std::string folded = lower_case(name);
  return role_named(folded) || columns.contains(folded) || (!name.empty() && folded == lower_case(document));
}

std::map<std::string, FieldRole, std::less<>> parse_columns(std::span<const std::string> words) {
  std::map<std::string, FieldRole, std::less<>> columns;
  FieldRoles given;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    require(equals != std::string::npos && equals + 1 < word.size(),
            R"(--columns takes ROLE=FIELD, as in question=q,answer=a, but has "{}")", word);
    const auto match = role_named(lower_case(word.substr(0, equals)));
    require(
        match.has_value(),
        R"(--columns: "{}" is not a role, such as text, messages, system, question, input, answer, prompt, )"
        "completion or input_ids",
        word.substr(0, equals));
    require(
        !given.has(match->role) && columns.emplace(lower_case(word.substr(equals + 1)), match->role).second,
        R"(--columns: "{}" repeats a role or a field)", word);
    given.add(match->role);
  }
  return columns;
}

}  // namespace tonic
