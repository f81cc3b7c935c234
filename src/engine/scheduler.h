#pragma once

#include <array>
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
//   while (!scheduler.idle()) {
//     while (scheduler.can_plan()) runner.start(scheduler.plan());
//     deliver(scheduler.advance(runner.finish()));
//   }
//
// Requests are served in order of arrival from one budget of tokens a step. A prompt that does not fit takes
// the rest of the budget, so only the youngest running sequence is ever part-way through its prompt, and the
// decodes come before it. When pages run out, the youngest gives up its own and is computed again later.
//
// Where the limits allow, it plans one step ahead of the outputs that it has, so that the device never waits
// for the host. A token that is still being chosen is then fed back on the device. If it turns out to end its
// reply, a row has been computed in vain.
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

  bool idle() const { return running_.empty() && waiting_.empty() && unfinished_steps() == 0; }
  EngineCounters counters() const;

  bool can_plan() const;

  // The result lasts until the next call of anything else.
  const Step& plan();

  // Takes the outputs of the older unfinished step.
  std::vector<Update> advance(std::vector<Token> outputs);

 private:
  struct Outputs {
    int32_t first = 0;
    int32_t count = 0;
  };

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

    std::array<Outputs, 2> awaited{};  // From unfinished steps, even and odd.

    int64_t unplanned() const { return unreported + awaited[0].count + awaited[1].count; }
    bool awaits_token() const { return unplanned() > std::ssize(tokens); }
  };

  int64_t unfinished_steps() const { return totals_.steps - finished_steps_; }
  Outputs& being_planned(Sequence& sequence) const { return sequence.awaited[totals_.steps % 2]; }

  bool admit();
  bool plan_piece(Sequence& sequence);
  void publish(Sequence& sequence);
  bool make_room(Sequence& sequence, int64_t length);
  void plan_output(Sequence& sequence, int64_t position, int64_t row);
  Finish accept(Sequence& sequence, Token token, std::vector<Token>& reported);

  Limits limits_;
  PagePool pages_;
  std::vector<Sequence> running_;  // Oldest first, and all older than those waiting.
  std::deque<Sequence> waiting_;
  EngineCounters totals_;
  int64_t finished_steps_ = 0;

  Step step_;
  int64_t step_budget_ = 0;  // In rows.
};

}  // namespace tonic
