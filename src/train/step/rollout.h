#pragma once

#include <functional>
#include <span>
#include <vector>

#include "data/excerpt.h"
#include "engine/runner.h"
#include "text/tokenizer.h"

namespace tonic {

// A prompt and the reply that was sampled for it.
struct Rollout {
  explicit Rollout(std::span<const int32_t> prompt)
      : tokens(prompt.begin(), prompt.end()), targets(prompt.size() - 1, kNoTarget) {}

  void add(int32_t token, float logprob);

  std::span<const int32_t> prompt() const { return std::span(tokens).first(tokens.size() - logprobs.size()); }
  std::span<const int32_t> reply() const { return std::span(tokens).last(logprobs.size()); }

  // The reply, without its stop token or any special one.
  std::string text(const Tokenizer& tokenizer) const;

  // The reply's tokens are its trained targets.
  Excerpt excerpt() const { return {std::span(tokens).first(targets.size()), targets}; }

  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;
  std::vector<float> logprobs;  // Of the reply's tokens, as the engine reported them.
  bool is_truncated = false;    // It reached its limit before a stop token.
};

// Receives each rollout as it ends, with the index of its request.
using RolloutSink = std::function<void(int64_t index, const Rollout&)>;

// Requests with the same prompt share its pages, but nothing is cached from one call to the next, since the
// weights may have changed.
std::vector<Rollout> roll_out(Runner& runner, std::span<const Request> requests, const RolloutSink& on_end);

}  // namespace tonic
