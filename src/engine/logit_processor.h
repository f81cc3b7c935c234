#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/runner.h"
#include "grammar/matcher.h"

namespace tonic {

// Turns a request's penalties, biases, min_p, min_tokens and grammar into AdjustLogits's inputs at each step.
class LogitProcessor {
 public:
  LogitProcessor(const Request& request, std::span<const int32_t> prompt, int64_t vocabulary);

  // Finds the next token's mask, and returns the work that it took, in the Matcher's steps.
  int64_t prepare() { return matcher_ ? matcher_->prepare() : 0; }

  // For the step's latest output, which chooses the reply's next token.
  void add_to(Step& step);

  // Takes that token, unless the grammar had none to allow.
  bool accept(int32_t token);

 private:
  LogitEdit& edit_of(int32_t token);

  Sampling sampling_;
  int64_t tokens_before_stop_;
  size_t stop_edits_;  // The first edits are those of the stop tokens.
  std::vector<LogitEdit> edits_;

  struct History {
    size_t edit;
    bool in_reply = false;
  };
  std::unordered_map<int32_t, History> histories_;  // By token.
  std::optional<Matcher> matcher_;
};

}  // namespace tonic
