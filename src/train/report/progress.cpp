#include "train/report/progress.h"

#include <cmath>
#include <cstdio>
#include <string>

#include <fmt/core.h>
#include <unistd.h>

#include "core/sizes.h"

namespace tonic {
namespace {

using namespace std::chrono_literals;

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

// Unlike fmt::print it never throws, so a terminal that has gone away does not end the run.
void show(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace

Progress::Progress(int64_t steps) : steps_(steps), is_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (bar_is_drawn_) show("\n");
}

void Progress::update(const StepRecord& record, int64_t tokens, Seconds took) {
  constexpr double kFade = 0.9;
  const int64_t step = record.step;
  recent_steps_ = recent_steps_ * kFade + 1;
  recent_tokens_ = recent_tokens_ * kFade + static_cast<double>(tokens);
  recent_seconds_ = recent_seconds_ * kFade + took.count();

  const auto now = std::chrono::steady_clock::now();
  if (now < next_draw_ && step < steps_) return;
  next_draw_ = now + (is_terminal_ ? 100ms : 10s);

  const double seconds_left = static_cast<double>(steps_ - step) * recent_seconds_ / recent_steps_;
  const bool has_reward = record.measures.contains("reward");
  const std::string figures =
      fmt::format("{}/{}  {} {:.3f}  {} tokens/s  {} left", step, steps_, has_reward ? "reward" : "loss",
                  has_reward ? record.measures.at("reward") : record.loss,
                  format_count(recent_tokens_ / recent_seconds_), format_duration(seconds_left));
  if (!is_terminal_) {
    show("step " + figures + "\n");
    return;
  }
  constexpr int64_t kBarWidth = 16;
  show(fmt::format("\r[{:.<{}}] {}\033[K", std::string(kBarWidth * step / steps_, '#'), kBarWidth, figures));
  bar_is_drawn_ = true;
}

void Progress::note(std::string_view line) {
  if (bar_is_drawn_) {
    show("\r\033[K");
    next_draw_ = {};
  }
  bar_is_drawn_ = false;
  show(fmt::format("{}\n", line));
}

}  // namespace tonic
