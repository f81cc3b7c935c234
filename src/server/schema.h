#pragma once

// The JSON of a completion's reply, whole or as server-sent events.

#include <span>
#include <string>

#include "server/choice.h"

namespace tonic {

class ReplySchema {
 public:
  // Both outlive the schema.
  ReplySchema(const Completion& completion, const ServedModel& model);

  std::string whole(std::span<const Choice> choices, int64_t generated_tokens) const;

  // `first` says that the choice has had no event yet.
  std::string event(int64_t index, const Delta& delta, bool first) const;
  std::string last_events(int64_t generated_tokens) const;

 private:
  Json envelope(Json choices) const;
  Json choice(int64_t index, const Delta& delta, bool first) const;
  Json usage(int64_t generated_tokens) const;
  Json text_logprobs(const Delta& delta) const;
  Json chat_logprobs(const Delta& delta) const;
  Json chat_token(int32_t id, float logprob) const;
  std::string spelling(int32_t id) const;

  const Completion& completion_;
  const ServedModel& model_;
  bool chat_;
  std::string id_;
  int64_t created_;
};

}  // namespace tonic
