#include "engine/drafts/estimates.h"

#include <algorithm>
#include <cmath>

#include "core/sizes.h"

namespace tonic {
namespace {

constexpr int64_t kFreshSteps = 256;

int64_t size_class(int64_t count) { return round_up_to_bits(count, 2); }

}  // namespace

AcceptanceRates::AcceptanceRates() {
  for (int streak = 0; streak < kStreaks; ++streak) {
    for (const DraftSource source : {DraftSource::prompt, DraftSource::reply})
      rates_[index_of(source, streak)].prior = 1 - 1.5 / std::max(streak, 2);
    rates_[index_of(DraftSource::resumed, streak)].prior = 1 - 1.5 / (streak + 3);
    rates_[index_of(DraftSource::grammar, streak)].prior = 0.9;
    rates_[index_of(DraftSource::model, streak)].prior = 0.7;
  }
}

size_t AcceptanceRates::index_of(DraftSource source, int streak) {
  return static_cast<size_t>(source) * kStreaks + std::min(streak, kStreaks - 1);
}

double AcceptanceRates::Rate::chance() const {
  constexpr double kPriorTrials = 3;
  return (hits + prior * kPriorTrials) / (trials + kPriorTrials);
}

void AcceptanceRates::Rate::keep(double share) {
  hits *= share;
  trials *= share;
}

void AcceptanceRates::record(DraftSource source, int streak, bool was_right) {
  Rate& rate = rates_[index_of(source, streak)];
  rate.keep(0.98);
  rate.hits += was_right ? 1 : 0;
  rate.trials += 1;
}

void AcceptanceRates::fade(DraftSource source) {
  for (int streak = 0; streak < kStreaks; ++streak) rates_[index_of(source, streak)].keep(0.998);
}

void StepTimes::record(int64_t sequences, int64_t drafts, double seconds_a_unit, int64_t step) {
  const auto [found, is_new] = timings_[size_class(sequences)].try_emplace(size_class(drafts));
  Timings& timings = found->second;
  if (is_new || step - timings.step > kFreshSteps) timings.latest.fill(seconds_a_unit);
  std::shift_right(timings.latest.begin(), timings.latest.end(), 1);
  timings.latest.front() = seconds_a_unit;
  timings.step = step;
}

std::optional<double> StepTimes::seconds_a_unit(int64_t sequences, int64_t drafts, int64_t step) const {
  const auto found = timings_.find(size_class(sequences));
  if (found == timings_.end()) return std::nullopt;
  std::optional<double> nearest;
  int64_t least_distance = INT64_MAX;
  for (const auto& [timed_drafts, timings] : found->second) {
    const int64_t distance = std::abs(timed_drafts - size_class(drafts));
    if (step - timings.step > kFreshSteps || distance >= least_distance) continue;
    least_distance = distance;
    nearest = std::ranges::min(timings.latest);
  }
  return nearest;
}

}  // namespace tonic
