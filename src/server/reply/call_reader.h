#pragma once

#include <memory>
#include <string>

#include "server/reply/reply_parser.h"

namespace tonic {

// Reads the body of what may be a call (chat/markup.h), and passes its arguments on as JSON while they
// arrive.
class CallReader {
 public:
  enum class Outcome : uint8_t { undecided, call, text };

  virtual ~CallReader() = default;

  // Consumes `input` up to the body's end.
  virtual Outcome read(std::string& input, Message& message) = 0;

  // For when no more is coming.
  virtual Outcome finish(std::string& input, Message& message) = 0;

  // What has been consumed, if the outcome is `text`.
  virtual std::string text() const { return {}; }
};

// The form and the tool outlive a reader, and `index` is the call's place in the message.

// For a body that has the name too.
std::unique_ptr<CallReader> make_object_reader(const ReplyForm& form, int64_t index);

// For arguments that begin with a bracket.
std::unique_ptr<CallReader> make_literal_reader(const ReplyForm& form, int64_t index);

std::unique_ptr<CallReader> make_tagged_reader(const ReplyForm& form, const CallableTool& tool,
                                               int64_t index);

}  // namespace tonic
