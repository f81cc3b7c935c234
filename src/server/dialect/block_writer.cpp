#include "server/dialect/block_writer.h"

#include <iterator>

#include <nlohmann/json.hpp>

namespace tonic {

std::string inside_of(const Json& value) {
  std::string text = value.dump();
  text.pop_back();
  text.erase(0, 1);
  return text;
}

void BlockWriter::add_whole(std::span<const Choice> choices, const Usage& usage) {
  usage_ = usage;
  take(choices.front().delta());
  context_.text.add(whole());
}

void BlockWriter::add_event(const Event& event) {
  usage_ = event.usage;
  if (!std::exchange(has_begun_, true)) on_begin();
  take(event.delta);
  context_.text.add(std::exchange(events_, {}));
}

std::string BlockWriter::last_events(const Usage& /*usage*/) {
  on_close();
  on_end();
  return std::exchange(events_, {});
}

std::string BlockWriter::error_events(const ApiError& error) {
  events_.clear();
  if (!has_begun_) on_begin();
  on_error(error);
  return std::exchange(events_, {});
}

void BlockWriter::emit(std::string_view type, std::string_view members) {
  fmt::format_to(std::back_inserter(events_), "event: {0}\ndata: {{\"type\":\"{0}\"{1}{2}}}\n\n", type,
                 members.empty() ? "" : ",", members);
}

// The rest of a call that is under way comes before anything else that the delta holds.
void BlockWriter::take(const Delta& delta) {
  outcome_ = delta.outcome;
  std::span<const CallPiece> calls = delta.message.calls;
  for (; !calls.empty() && calls.front().name.empty(); calls = calls.subspan(1))
    extend(calls.front().arguments);
  add_text(Kind::reasoning, delta.message.reasoning);
  add_text(Kind::text, delta.message.content);
  for (const CallPiece& piece : calls) {
    if (!piece.name.empty()) open({.kind = Kind::call, .name = piece.name, .call_id = new_call_id()});
    extend(piece.arguments);
  }
  if (outcome_.finish != Finish::none && blocks_.empty()) open({Kind::text});
}

void BlockWriter::add_text(Kind kind, const std::string& piece) {
  if (!piece.empty() && (blocks_.empty() || blocks_.back().kind != kind)) open({kind});
  extend(piece);
}

void BlockWriter::open(Block block) {
  if (has_begun_ && !blocks_.empty()) on_close();
  blocks_.push_back(std::move(block));
  held_bytes_ += sizeof(Block);
  if (has_begun_) on_open();
}

void BlockWriter::extend(const std::string& piece) {
  if (piece.empty()) return;
  blocks_.back().text += piece;
  held_bytes_ += std::ssize(piece);
  if (has_begun_) on_text(piece);
}

}  // namespace tonic
