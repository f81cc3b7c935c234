#include "server/reply/call_reader.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace tonic {
namespace {

// Null unless the text is an object that names one of the tools.
Json parse_call(std::string_view text, std::span<const std::string> tools) {
  Json call;
  try {
    call = parse_json(text, "a tool call");
  } catch (const Error&) {
    return nullptr;
  }
  const auto is_named = [&](const std::string& tool) { return call.at("name") == tool; };
  return call.contains("name") && std::ranges::any_of(tools, is_named) ? call : nullptr;
}

Json* arguments_of(Json& call) {
  for (const char* key : {"arguments", "parameters"}) {
    if (call.contains(key)) return &call[key];
  }
  return nullptr;
}

}  // namespace

// JSON has no '<' outside strings, so there it is the closing tag of a call that lacks a brace.
CallReader::Outcome CallReader::read(std::string& input, Message& message) {
  size_t used = 0;
  bool ended = false;
  while (used < input.size() && !ended) {
    const char next = input[used];
    const bool is_space = std::isspace(static_cast<unsigned char>(next)) != 0;
    ended = depth_ == 0 ? next != '{' && !is_space : next == '<' && !in_string_;
    if (ended) break;
    consume(input[used++], message);
    ended = depth_ == 0 && !is_space;
  }
  input.erase(0, used);
  return ended ? finish(message) : Outcome::undecided;
}

CallReader::Outcome CallReader::finish(Message& message) {
  if (part_ != Part::head) return Outcome::call;
  Json call = parse_call(head_, tools_);
  if (call.is_null()) return Outcome::text;
  const Json* arguments = arguments_of(call);
  CallPiece piece{index_, call["name"], "{}"};
  if (arguments != nullptr && !arguments->is_null()) {
    piece.arguments = arguments->is_string() ? arguments->get<std::string>() : arguments->dump();
  }
  message.calls.push_back(std::move(piece));
  return Outcome::call;
}

void CallReader::track(char next) {
  if (std::exchange(escaped_, false)) return;
  if (next == '"') {
    in_string_ = !in_string_;
  } else if (in_string_) {
    escaped_ = next == '\\';
  } else if (next == '{' || next == '[') {
    ++depth_;
  } else if (next == '}' || next == ']') {
    --depth_;
  }
}

void CallReader::consume(char next, Message& message) {
  track(next);
  if (part_ == Part::head && depth_ == 2 && !std::exchange(nested_before_, true) &&
      begin_arguments(message)) {
    part_ = Part::arguments;
  }
  if (part_ == Part::head) head_ += next;
  if (part_ != Part::arguments) return;
  message.add_arguments(index_, {&next, 1});
  if (depth_ == 1) part_ = Part::tail;
}

// The head ends where a nested value begins. Completed with a stand-in, it shows whose value that is.
bool CallReader::begin_arguments(Message& message) {
  Json call = parse_call(head_ + "[]}", tools_);
  const Json* arguments = arguments_of(call);
  if (arguments == nullptr || !arguments->is_array()) return false;
  message.calls.push_back({index_, call["name"]});
  return true;
}

}  // namespace tonic
