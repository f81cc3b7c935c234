#pragma once

#include <deque>
#include <vector>

#include "engine/page_pool.h"
#include "engine/runner.h"

namespace tonic {

// Continuous batching, as a state machine that touches no device, clock or thread:
//
//   while (!scheduler.idle()) deliver(scheduler.advance(runner.run(scheduler.plan())));
//
// Requests are served in order of arrival from one budget of tokens a step. A prompt that does not fit takes
// the rest of the budget, so only the youngest running sequence is ever part-way through its prompt, and the
// decodes come before it. When pages run out, the youngest gives up its own and is computed again later.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), pages_(limits.pages) {}

  // Throws if the request fails check().
  void add(RequestId id, Request request);

  // Does nothing to a request that has ended.
  void cancel(RequestId id);

  bool idle() const { return running_.empty() && waiting_.empty(); }
  int64_t free_pages() const { return pages_.free_pages(); }

  // The next step of a scheduler that is not idle. Nothing may be added or cancelled until advance() has
  // taken its outputs.
  const Step& plan();
  std::vector<Update> advance(std::vector<Token> outputs);

 private:
  struct Sequence {
    RequestId id;
    Request request;              // Less its prompt, which starts `tokens`.
    std::vector<int32_t> tokens;  // The prompt and the reply so far.
    int64_t unreported;           // The position of the next token to report.
    int64_t end;                  // The length at which it ends.

    std::vector<int32_t> pages;
    int64_t cached = 0;  // How many of the tokens the pages hold.

    int64_t planned_outputs = 0;
  };

  void make_room();
  bool admit();
  bool plan_piece(Sequence& sequence);
  SamplingControls controls_for(const Sequence& sequence, int64_t position) const;
  static Finish accept(Sequence& sequence, const Token& token);

  Limits limits_;
  PagePool pages_;
  std::vector<Sequence> running_;  // Oldest first, and all older than those waiting.
  std::deque<Sequence> waiting_;
  Step step_;
};

}  // namespace tonic
