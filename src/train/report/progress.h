#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "train/report/step_record.h"

namespace tonic {

using Seconds = std::chrono::duration<double>;

// Shows a run's progress on standard error: a bar on a terminal, and otherwise a plain line now and then.
class Progress {
 public:
  explicit Progress(int64_t steps);
  Progress(const Progress&) = delete;
  ~Progress();

  // It shows the reward if there is one, and otherwise the loss.
  void update(const StepRecord& record, int64_t tokens, Seconds took);

  // Prints a line that stays.
  void note(std::string_view line);

 private:
  int64_t steps_;
  bool is_terminal_;
  bool bar_is_drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;

  // Sums over recent steps, in which older ones fade.
  double recent_steps_ = 0;
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

}  // namespace tonic
