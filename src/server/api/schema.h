#pragma once

// The JSON of a completion's reply, whole or as server-sent events.

#include <span>
#include <string>

#include "server/api/scored_prompt.h"
#include "server/http/lazy_json.h"
#include "server/reply/choice.h"

namespace tonic {

struct Usage {
  int64_t prompt_tokens = 0;  // Each prompt counts once, however many choices it has.
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

// What one update gave a choice of a stream.
struct Event {
  int64_t index;
  Delta delta;
  bool first;  // Of its choice.
  Usage usage;
};

class ReplySchema {
 public:
  // All outlive the schema. There is a scored prompt for each prompt, if the request asks for that.
  ReplySchema(const Completion& completion, const std::vector<ScoredPrompt>& scored_prompts,
              const ServedModel& model, LazyJson& text);

  // These add to the text. What they are given must last until that has been written.
  void add_whole(std::span<const Choice> choices, const Usage& usage) const;
  void add_event(const Event& event) const;

  // Either ends a stream.
  std::string last_events(const Usage& usage) const;
  static std::string error_events(std::string_view error);

 private:
  Json envelope(Json choices) const;
  Json choice(int64_t index, const Delta& delta, bool first) const;
  Json message(int64_t index, const Message& message, bool first) const;
  std::span<const PlacedToken> scored_prompt_of(int64_t index) const;
  Json prompt_logprobs(int64_t index) const;
  Json text_logprobs(std::span<const PlacedToken> prompt, std::span<const PlacedToken> reply) const;
  Json chat_logprobs(std::span<const PlacedToken> reply) const;
  Json chat_token(int32_t id, float logprob) const;
  std::string spelling(int32_t id) const;

  const Completion& completion_;
  const std::vector<ScoredPrompt>& scored_prompts_;
  const ServedModel& model_;
  LazyJson& text_;
  bool chat_;
  std::string id_;
  uint64_t call_seed_;
  int64_t created_;
};

}  // namespace tonic
