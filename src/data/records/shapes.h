#pragma once

// The shapes that records come in, and what their fields are called.

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "data/data_spec.h"

namespace tonic {

// What a field is for.
enum class FieldRole : uint8_t {
  input_ids,
  labels,
  attention_mask,
  completion_mask,
  assistant_masks,
  messages,
  prompt,
  completion,
  instruction,
  question,
  input,
  answer,
  chosen,
  rejected,
  reasoning,
  history,
  system,
  tools,
  functions,
  tool_choice,
  chat_template_kwargs,
  reasoning_effort,
  label,
  text,
  document,  // Named by --text-field, or the only one that could be: text, a chat or ids, by its type.
};

constexpr int kFieldRoles = static_cast<int>(FieldRole::document) + 1;

class FieldRoles {
 public:
  constexpr FieldRoles(std::initializer_list<FieldRole> roles = {}) {
    for (const FieldRole role : roles) add(role);
  }

  constexpr void add(FieldRole role) { bits_ |= 1U << static_cast<int>(role); }
  constexpr FieldRoles operator|(FieldRoles other) const {
    other.bits_ |= bits_;
    return other;
  }

  bool has(FieldRole role) const { return has_any({role}); }
  bool has_any(FieldRoles other) const { return (bits_ & other.bits_) != 0; }
  bool has_all(FieldRoles other) const { return (bits_ & other.bits_) == other.bits_; }
  bool empty() const { return bits_ == 0; }

 private:
  uint32_t bits_ = 0;
};

// What may stand beside any chat.
constexpr FieldRoles kChatSettings = {FieldRole::system,
                                      FieldRole::tools,
                                      FieldRole::functions,
                                      FieldRole::tool_choice,
                                      FieldRole::chat_template_kwargs,
                                      FieldRole::reasoning_effort,
                                      FieldRole::label};

// The first of its names, under which a chat record keeps it.
std::string_view name_of(FieldRole role);

struct RoleMatch {
  FieldRole role;
  int rank;  // Of several fields with one role, the lowest counts.
};

// By the names that data sets use, in lower case.
std::optional<RoleMatch> role_named(std::string_view name);

struct RecordShape {
  std::string_view name;
  FieldRoles needs;   // One of these,
  FieldRoles answer;  // and one of these, if there are any.
  FieldRoles reads;   // All that it reads, those included.

  bool fits(FieldRoles present, bool needs_answer) const {
    return present.has_any(needs) && (!needs_answer || answer.empty() || present.has_any(answer));
  }
};

// A record has the first that fits it.
std::span<const RecordShape> shapes_for(RecordForm form);

// What the user has said about the fields.
struct FieldNames {
  std::string document;                                   // --text-field. Empty if it is to be found.
  std::map<std::string, FieldRole, std::less<>> columns;  // --columns, by field in lower case.
  bool has_other_sources = false;  // Which may be the ones that `columns` is meant for.
  bool needs_answer = true;
  bool prefers_text = false;  // A record's "text" counts before its pair of fields.
  RecordForm form = RecordForm::document;

  // Whether a column of that name would be read.
  bool knows(const std::string& name) const;
};

// Reads the words of --columns.
std::map<std::string, FieldRole, std::less<>> parse_columns(std::span<const std::string> words);

}  // namespace tonic
