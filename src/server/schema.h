#pragma once

// The JSON of a completion's reply, whole or as server-sent events.

#include <span>
#include <string>

#include "server/choice.h"

namespace tonic {

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, however many choices it has.
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

class ReplySchema {
 public:
  // Both outlive the schema.
  ReplySchema(const Completion& completion, const ServedModel& model);

  std::string whole(std::span<const Choice> choices, const Usage& usage) const;

  // `first` says that the choice has had no event yet.
  std::string event(int64_t index, const Delta& delta, bool first, const Usage& usage) const;
  std::string last_events(const Usage& usage) const;

 private:
  Json envelope(Json choices) const;
  Json choice(int64_t index, const Delta& delta, bool first) const;
  Json message(int64_t index, const Message& message, bool first) const;
  Json prompt_logprobs(const Delta& delta) const;
  Json text_logprobs(const Delta& delta) const;
  Json chat_logprobs(const Delta& delta) const;
  Json chat_token(int32_t id, float logprob) const;
  std::string spelling(int32_t id) const;

  const Completion& completion_;
  const ServedModel& model_;
  bool chat_;
  std::string id_;
  uint64_t call_seed_;
  int64_t created_;
};

}  // namespace tonic
