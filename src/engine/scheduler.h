#pragma once

#include <vector>

#include "engine/counters.h"
#include "engine/drafts/proposer.h"
#include "engine/fair_queue.h"
#include "engine/runner.h"

namespace tonic {

// Continuous batching, as a state machine that touches no device, clock or thread:
//
//   while (!scheduler.idle()) {
//     while (scheduler.can_plan()) runner.start(scheduler.plan());
//     deliver(scheduler.advance(runner.finish()));
//   }
//
// Running sequences are served in order from one budget of tokens a step. A prompt that does not fit takes
// the rest of the budget, so prompts come last, after the decodes. When pages run out, the last sequence
// gives up its own and is computed again later.
//
// No group of requests is another's wait:
// - FairQueue decides who starts next, and a group that runs more than its share yields slots and pages.
// - A prompt overtakes one that has at least twice as far to go, and takes up to half of each step.
// - A group whose masks have taken more work than a step allows sits out as many steps as that was worth.
//
// Where the limits allow, it plans one step ahead of the outputs that it has, so that the device never waits
// for the host. A token that is still being chosen is then fed back on the device. If it turns out to end its
// reply, a row has been computed in vain.
//
// While all the running sequences are replying, it may speculate (see drafts/drafts.h). A round then has
// three parts:
// - Propose. The Proposer chooses the drafts. Those of the runner's drafter take a step of their own.
// - Verify. Each piece has its sequence's drafts after the newest token, and an output for every row.
// - Commit. Outputs are taken for as long as they equal the drafts, and all else is rolled back. Only then
//   are pages offered to the prefix cache.
//
// It remembers what the pages hold, so no other scheduler may use its runner meanwhile. That also keeps the
// prefix cache to one set of weights.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits);

  // Throws if the request fails check(). Without a group, it forms one of its own under its id.
  void add(RequestId id, Request request, std::optional<GroupId> group = {});

  // Does nothing to a request that has ended.
  void cancel(RequestId id);
  void cancel_group(GroupId id);

  // While a group is paused, its requests wait and hold no slots or pages.
  void pause(GroupId id, bool paused);

  bool idle() const { return running_.empty() && queue_.next() == nullptr && unfinished_steps() == 0; }
  EngineCounters counters() const;

  bool can_plan() const;

  // The result lasts until the next call of anything else.
  const Step& plan();

  // Takes the outputs of the older unfinished step.
  std::vector<Update> advance(StepOutputs outputs);

 private:
  using Outputs = Sequence::Outputs;
  using Place = std::vector<Sequence>::iterator;

  // What is remembered of a step until it has finished.
  struct Planned {
    StepKind kind = StepKind::prefill;
    int64_t sequences = 0;
    int64_t drafts = 0;       // That it verifies.
    int32_t drafts_each = 0;  // That it makes, if it is the drafter's.
    bool ends_round = false;
  };

  const Planned& latest() const { return planned_[(totals_.steps + 1) % 2]; }
  int64_t unfinished_steps() const { return totals_.steps - finished_steps_; }
  Outputs& being_planned(Sequence& sequence) const { return sequence.awaited[totals_.steps % 2]; }

  int64_t pages_to_compute(const Sequence& sequence, int64_t tokens) const;
  bool admit(RequestGroup* group, Place place, int64_t promised_pages = 0);
  void preempt(Place place);
  void make_way();
  void overtake();

  std::vector<Drafts> find_drafts();
  void propose();
  void plan_drafter_step();
  void take_drafts(std::span<const Token> outputs);

  int64_t mask_allowance() const;
  void plan_model_step();
  void plan_pieces();
  bool prepare_logit_processor(Sequence& sequence);
  bool plan_piece(Sequence& sequence);
  void publish(Sequence& sequence);
  bool make_room(Sequence& sequence, int64_t length);
  int64_t plan_outputs(Sequence& sequence, int64_t end);
  std::span<const int32_t> tokens_of_piece(const Sequence& sequence, int64_t end);
  SamplingControls controls_for(const Sequence& sequence, int64_t position) const;

  Finish commit(Sequence& sequence, std::span<Token> outputs, std::vector<Update>& updates);
  Finish accept(Sequence& sequence, Token token, std::vector<Token>& reported);
  void roll_back(Sequence& sequence, int64_t accepted);

  Limits limits_;
  PagePool pages_;
  std::vector<Sequence> running_;
  FairQueue queue_;
  EngineCounters totals_;
  int64_t finished_steps_ = 0;
  int64_t mask_clock_ = 0;  // The mask work that one group could have earned by now.

  Proposer proposer_;
  bool expects_drafts_ = false;  // So the next step is not planned ahead, since they need the newest tokens.

  Step step_;
  int64_t step_budget_ = 0;             // In rows.
  std::vector<int32_t> joined_tokens_;  // Of the step's pieces that have drafts.
  std::array<Planned, 2> planned_;      // Even and odd steps.
};

}  // namespace tonic
