#include "train/run/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

#include "core/sizes.h"

namespace tonic {
namespace {

// In a run that was planned with this many steps from its start.
double planned_rate(const Settings& settings, int64_t steps, int64_t step) {
  if (step <= settings.warmup_steps) return settings.lr * step / settings.warmup_steps;
  const int64_t decay_steps = settings.schedule == "constant" ? 0
                              : settings.schedule == "wsd"    ? std::llround(settings.decay_share * steps)
                                                              : steps;
  const int64_t last_at_peak = std::max(settings.warmup_steps, steps - decay_steps);
  if (step <= last_at_peak) return settings.lr;
  const double progress = static_cast<double>(step - last_at_peak) / (steps - last_at_peak);
  const double height =
      settings.schedule == "cosine" ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return settings.lr * std::lerp(settings.final_lr_ratio, 1.0, height);
}

// A sudden rise would undo some of what the low rates have settled, so the rate is warmed up again.
int64_t climbing_steps(const Settings& settings, int64_t steps, const Extension& extension) {
  return std::max<int64_t>(std::min(settings.warmup_steps, ceil_div(steps - extension.after_step, 10)), 1);
}

// In a run that these extensions have brought to `steps`.
double extended_rate(const Settings& settings, std::span<const Extension> extensions, int64_t steps,
                     int64_t step) {
  if (extensions.empty()) return planned_rate(settings, steps, step);
  const Extension& last = extensions.back();
  const auto earlier_rate = [&](int64_t at) {
    return extended_rate(settings, extensions.first(extensions.size() - 1), last.earlier_steps, at);
  };
  if (step <= last.after_step) return earlier_rate(step);

  const double rate = planned_rate(settings, steps, step);
  const double climbed = static_cast<double>(step - last.after_step) / climbing_steps(settings, steps, last);
  if (climbed >= 1 || rate == 0) return rate;
  const double share = earlier_rate(last.after_step) / planned_rate(settings, steps, last.after_step);
  return rate * std::lerp(share, 1.0, climbed);
}

}  // namespace

double learning_rate(const Settings& settings, int64_t step) {
  return extended_rate(settings, settings.extensions, settings.steps, step);
}

std::string describe_extension(const Settings& settings) {
  const Extension& last = settings.extensions.back();
  const int64_t joining = last.after_step + climbing_steps(settings, settings.steps, last);
  return fmt::format(
      "Extended from {} to {} steps after step {}: the learning rate goes from {:.3g} to {:.3g} at step {}, "
      "and then follows the {} schedule of the longer run",
      last.earlier_steps, settings.steps, last.after_step, learning_rate(settings, last.after_step),
      learning_rate(settings, joining), joining, settings.schedule);
}

}  // namespace tonic
