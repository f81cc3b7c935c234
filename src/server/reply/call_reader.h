#pragma once

#include <span>
#include <string>

#include "server/reply/reply_parser.h"

namespace tonic {

// Reads what may be a tool call: a JSON object with a known "name", and "arguments" or "parameters". Where
// the name comes first, as it nearly always does, the arguments are passed on as they arrive.
class CallReader {
 public:
  enum class Outcome : uint8_t { undecided, call, text };

  // `index` is the call's place in the message. The names outlive the reader.
  CallReader(std::span<const std::string> tools, int64_t index) : tools_(tools), index_(index) {}

  // Consumes `input` up to the object's end.
  Outcome read(std::string& input, Message& message);

  // For when no more is coming.
  Outcome finish(Message& message);

  // What has been consumed, if the outcome is `text`.
  const std::string& text() const { return head_; }

 private:
  enum class Part : uint8_t { head, arguments, tail };

  void track(char next);
  void consume(char next, Message& message);
  bool begin_arguments(Message& message);

  std::span<const std::string> tools_;
  int64_t index_;
  Part part_ = Part::head;
  std::string head_;
  bool nested_before_ = false;

  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace tonic
