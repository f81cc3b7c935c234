#pragma once

#include <chrono>
#include <fstream>
#include <optional>

#include "train/report.h"
#include "train/tensorboard.h"

namespace tonic {

// A run's steps as they are shown in its folder: metrics.jsonl, TensorBoard's events and report.html.
class RunLog {
 public:
  // Goes on after `step`. Later steps will be taken again, so what was written of them goes.
  RunLog(Path folder, RunOutline outline, int64_t step);

  // Also renews the report, at an evaluation or if it is getting old.
  void append(const StepRecord& record);

  void write_report(RunStatus status, std::string_view error = {});

 private:
  void read_metrics(int64_t last_step);
  void show_in_tensorboard(const StepRecord& record);

  Path folder_;
  Report report_;
  std::ofstream metrics_;
  std::optional<TensorBoardLog> tensorboard_;
  std::chrono::steady_clock::time_point next_report_;
};

}  // namespace tonic
