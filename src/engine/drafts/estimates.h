#pragma once

// The two things that decide whether drafts pay, as an engine has lately measured them.

#include <array>
#include <cstdint>
#include <map>
#include <optional>

#include "engine/drafts/drafts.h"

namespace tonic {

// How often a source's draft is right, given that its last `streak` tokens were.
class AcceptanceRates {
 public:
  AcceptanceRates();

  double chance(DraftSource source, int streak) const { return rates_[index_of(source, streak)].chance(); }
  void record(DraftSource source, int streak, bool was_right);

  // For a step in which the source could not be measured. In time it gets another try.
  void fade(DraftSource source);

 private:
  static constexpr int kStreaks = 17;

  struct Rate {
    double prior = 0;
    double hits = 0;
    double trials = 0;

    double chance() const;
    void keep(double share);
  };

  static size_t index_of(DraftSource source, int streak);

  std::array<Rate, size_t{5} * kStreaks> rates_;
};

// The time of a step, by its number of sequences and its number of drafts. It keeps seconds for each unit of
// a rough measure of work, so that a step that has not been timed can borrow from the nearest that has.
class StepTimes {
 public:
  void record(int64_t sequences, int64_t drafts, double seconds_a_unit, int64_t step);

  // Times go stale as contexts change. One that looks too long to try again is therefore forgotten.
  std::optional<double> seconds_a_unit(int64_t sequences, int64_t drafts, int64_t step) const;

 private:
  struct Timings {
    std::array<double, 3> latest;  // The least of them counts, since other work can only add time.
    int64_t step;
  };

  std::map<int64_t, std::map<int64_t, Timings>> timings_;  // By both numbers, rounded.
};

}  // namespace tonic
