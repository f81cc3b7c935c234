#include "engine/shared_steps.h"

#include <algorithm>

#include "core/error.h"

namespace tonic {
namespace {

enum class StepOrder : uint8_t { start, finish, dismiss };

// Calls visit() on each of a step's fields but the pieces, which point elsewhere.
void for_each_field(auto& step, const auto& visit) {
  [&](auto&... fields) { (visit(fields), ...); }(step.rows, step.kind, step.is_ahead, step.drafts,
                                                 step.output_rows, step.controls, step.adjustments,
                                                 step.edits, step.masks);
}

Parcel parcel_of(const Step& step) {
  Parcel parcel = Parcel::of(StepOrder::start, step.pieces);
  for (const Piece& piece : step.pieces) {
    parcel.write(piece.tokens);
    parcel.write(piece.pages);
  }
  for_each_field(step, [&](const auto& field) { parcel.write(field); });
  return parcel;
}

struct ReceivedStep {
  explicit ReceivedStep(Parcel& parcel) {
    parcel.read(step.pieces);
    for (Piece& piece : step.pieces) {
      piece.tokens = lists.emplace_back(parcel.next<std::vector<int32_t>>());
      piece.pages = lists.emplace_back(parcel.next<std::vector<int32_t>>());
    }
    for_each_field(step, [&](auto& field) { parcel.read(field); });
  }

  Step step;
  std::vector<std::vector<int32_t>> lists;
};

class LeadingRunner final : public Runner {
 public:
  LeadingRunner(const Ranks& ranks, Runner& own, const Limits& limits)
      : ranks_(ranks), own_(own), limits_(limits) {}

  const Limits& limits() const override { return limits_; }

  void start(const Step& step) override {
    require(!is_in_step_, "the ranks cannot go on after a step that failed half way");
    ranks_.broadcast(parcel_of(step));
    is_in_step_ = true;
    own_.start(step);
    is_in_step_ = false;
  }

  StepOutputs finish() override {
    ranks_.broadcast(Parcel::of(StepOrder::finish));
    return own_.finish();
  }

  // After a step that failed half way, the others are past hearing.
  void dismiss() const {
    if (!is_in_step_) ranks_.broadcast(Parcel::of(StepOrder::dismiss));
  }

 private:
  const Ranks& ranks_;
  Runner& own_;
  Limits limits_;
  bool is_in_step_ = false;
};

void follow_steps(const Ranks& ranks, Runner& own) {
  while (true) {
    Parcel parcel = ranks.broadcast();
    const auto order = parcel.next<StepOrder>();
    if (order == StepOrder::dismiss) return;
    order == StepOrder::start ? own.start(ReceivedStep(parcel).step) : void(own.finish());
  }
}

}  // namespace

void share_steps(const Ranks& ranks, Runner& own, const std::function<void(Runner&)>& use) {
  if (ranks.size() == 1) return use(own);

  // A page has the same number on every rank, so the smallest cache sets the limits.
  const std::vector<Limits> all = ranks.gather(own.limits());
  Limits limits = std::ranges::min(all, {}, &Limits::pages);
  limits.state_slots = std::ranges::min(all, {}, &Limits::state_slots).state_slots;
  limits.sequences = std::ranges::min(all, {}, &Limits::sequences).sequences;
  if (!ranks.leads()) return follow_steps(ranks, own);
  LeadingRunner leader(ranks, own, limits);
  try {
    use(leader);
  } catch (const Error&) {
    leader.dismiss();
    throw;
  }
  leader.dismiss();
}

}  // namespace tonic
