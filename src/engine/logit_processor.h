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
  int64_t prepare();

  // For the step's latest output, which chooses the reply's next token.
  void add_to(Step& step);

  // Takes that token, unless the grammar had none to allow.
  bool accept(int32_t token);

  // Moves on by a draft, and finds the mask after it. It may decline, as it does if the grammar forbids it.
  bool suppose(int32_t token);

  // Goes back to before the drafts. Nothing is accepted until then.
  void retract();

  // Fills `drafts` with what the grammar leaves no choice of but the spelling, and returns how many those
  // are.
  int forced_tokens(std::span<int32_t> drafts);

 private:
  LogitEdit& edit_of(int32_t token);
  void penalise(int32_t token);
  bool has_penalties() const;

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

  // What a draft has changed.
  struct Undo {
    int32_t token;
    std::optional<History> history;
    LogitEdit edit;
  };
  std::vector<Undo> undos_;
  int64_t supposed_ = 0;
  int64_t draft_work_ = 0;  // On drafts' masks, which prepare() has yet to report.
};

}  // namespace tonic
