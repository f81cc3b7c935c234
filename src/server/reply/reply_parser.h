#pragma once

// Sorts a reply's text, as it comes, into reasoning, content and tool calls. The result does not depend on
// how the text is cut into pieces.

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/markup.h"
#include "server/reply/value_types.h"

namespace tonic {

struct CallableTool {
  std::string name;
  std::map<std::string, ValueTypes, std::less<>> arguments;  // Only where the markup does not show types.
};

// What one request's replies may hold.
struct ReplyForm {
  Markup markup;
  Reasoning reasoning = Reasoning::possible;
  std::vector<CallableTool> tools;  // A call to anything else is mere text.
  bool parallel_calls = true;

  // The prompt ends within the message's reasoning, if that has begun, or its content.
  bool continues = false;

  // Null if there is none of that name.
  const CallableTool* find_tool(std::string_view name) const {
    const auto found = std::ranges::find(tools, name, &CallableTool::name);
    return found == tools.end() ? nullptr : &*found;
  }
};

struct CallPiece {
  int64_t index;
  std::string name;  // Only in a call's first piece.
  std::string arguments;

  bool operator==(const CallPiece&) const = default;
};

// An assistant's message, or a stretch of one.
struct Message {
  std::string reasoning;
  std::string content;
  std::vector<CallPiece> calls;

  void add_arguments(int64_t call, std::string_view text) {
    if (calls.empty() || calls.back().index != call) calls.push_back({call});
    calls.back().arguments += text;
  }

  bool operator==(const Message&) const = default;
};

// Each function appends to `message` whatever has become certain.
class ReplyParser {
 public:
  virtual ~ReplyParser() = default;

  virtual void push(std::string_view text, Message& message) = 0;

  // Returns whether the special token has a meaning here. If not, it is the caller's to drop or to push.
  virtual bool push_special(std::string_view token, Message& message) = 0;

  virtual void finish(Message& message) = 0;

  // Whether the reply must end, since its one call has.
  virtual bool over() const = 0;
};

// The form outlives the parser.
std::unique_ptr<ReplyParser> make_tag_parser(const ReplyForm& form);
std::unique_ptr<ReplyParser> make_harmony_parser(const ReplyForm& form);

inline std::unique_ptr<ReplyParser> make_parser(const ReplyForm& form) {
  return form.markup.is_harmony() ? make_harmony_parser(form) : make_tag_parser(form);
}

}  // namespace tonic
