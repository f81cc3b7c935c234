#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "engine/counters.h"
#include "engine/page_pool.h"
#include "engine/runner.h"
#include "engine/steering.h"

namespace tonic {

// Continuous batching, as a state machine that touches no device, clock or thread:
//
//   while (!scheduler.idle()) deliver(scheduler.advance(runner.run(scheduler.plan())));
//
// Requests are served in order of arrival from one budget of tokens a step. A prompt that does not fit takes
// the rest of the budget, so only the youngest running sequence is ever part-way through its prompt, and the
// decodes come before it. When pages run out, the youngest gives up its own and is computed again later.
//
// It remembers what the pages hold, so no other scheduler may use its runner meanwhile. That also keeps the
// prefix cache to one set of weights.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), pages_(limits) {}

  // Throws if the request fails check().
  void add(RequestId id, Request request);

  // Does nothing to a request that has ended.
  void cancel(RequestId id);

  bool idle() const { return running_.empty() && waiting_.empty(); }
  EngineCounters counters() const;

  // The next step of a scheduler that is not idle. Nothing may be added or cancelled until advance() has
  // taken its outputs.
  const Step& plan();
  std::vector<Update> advance(std::vector<Token> outputs);

 private:
  struct Sequence {
    RequestId id;
    Request request;              // Less its prompt, which starts `tokens`.
    std::vector<int32_t> tokens;  // The prompt and the reply so far.
    int64_t prompt_length;
    int64_t unreported;  // The position of the next token to report.
    int64_t end;         // The length at which it ends.

    Lease lease;
    int64_t computed = 0;  // How many of the tokens the pages hold.

    // From when it first runs.
    std::optional<int64_t> cached_tokens;
    std::unique_ptr<Steering> steering;

    int64_t planned_outputs = 0;
  };

  bool admit();
  bool plan_piece(Sequence& sequence);
  bool make_room(Sequence& sequence, int64_t length);
  void plan_output(Sequence& sequence, int64_t position, int64_t row);
  Finish accept(Sequence& sequence, Token token, std::vector<Token>& reported);

  Limits limits_;
  PagePool pages_;
  std::vector<Sequence> running_;  // Oldest first, and all older than those waiting.
  std::deque<Sequence> waiting_;
  EngineCounters totals_;

  Step step_;
  int64_t step_budget_ = 0;  // In rows.
};

}  // namespace tonic
