#pragma once

#include <span>
#include <vector>

#include "engine/drafts/estimates.h"
#include "engine/sequence.h"

namespace tonic {

// Decides which sequences get how many drafts, and from which source.
//
// A draft is worth the chance that it and all before it are accepted. A round takes every draft whose worth
// reaches some threshold, and the threshold is the one that promises the most tokens a second. Under load,
// where a row costs as much as it could gain, that leaves none.
class Proposer {
 public:
  explicit Proposer(const Limits& limits) : limits_(limits) {}

  // For sequences that are all replying. The result has an entry for each, or is empty if none gets a draft.
  // The runner's drafter has yet to fill in the tokens of its own.
  std::vector<Drafts> propose(std::span<Sequence> running);

  void record_outcome(const Drafts& drafts, int accepted);

  // Of a step of the model over replies alone, and of a step of the drafter with so many drafts for each.
  void record_step(int64_t sequences, int64_t drafts, double seconds);
  void record_drafter_step(int64_t sequences, int64_t drafts_each, double seconds);

 private:
  // What a sequence could have.
  struct Offers {
    Drafts host;
    Drafts model{DraftSource::model};
  };

  struct Round {
    std::vector<Drafts> drafts;
    double tokens = 0;  // That it is expected to give.
    int64_t count = 0;
    int64_t by_model = 0;  // Sequences.
    int model_drafts = 0;  // The most for any one of them.
  };

  Offers offers_for(Sequence& sequence, std::span<Sequence> running);
  Drafts look_up(Sequence& sequence, std::span<Sequence> running, int most);
  double trim(Drafts& drafts, double least_worth) const;
  Round round_of(std::span<const Offers> offers, int64_t room, double least_worth, bool with_model) const;
  double tokens_a_second(const Round& round) const;
  double step_units(int64_t sequences, int64_t drafts) const;
  double drafter_units(int64_t sequences, int64_t drafts_each) const;

  Limits limits_;
  AcceptanceRates rates_;
  StepTimes step_times_;
  StepTimes drafter_times_;
  int64_t steps_ = 0;
};

}  // namespace tonic
