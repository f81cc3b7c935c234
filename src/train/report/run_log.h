#pragma once

#include <chrono>
#include <fstream>
#include <functional>
#include <optional>
#include <set>

#include "train/report/progress.h"
#include "train/report/report.h"
#include "train/report/tensorboard.h"

namespace tonic {

// A run's steps as they are shown in its folder: metrics.jsonl, TensorBoard's events and report.html. A
// failure to write any of them is reported once and tried again later, and never ends the run.
class RunLog {
 public:
  // Goes on after `step`. Later steps will be taken again, so what was written of them goes.
  RunLog(Path folder, RunOutline outline, int64_t step, Progress& progress);

  // Also renews the report, at an evaluation or if it is getting old.
  void append(const StepRecord& record);

  // Also tries again to write any metrics that could not be.
  void write_report(RunStatus status, std::string_view error = {});

 private:
  void read_metrics(int64_t last_step);
  void write_metrics();
  void show_in_tensorboard(const StepRecord& record);
  bool attempt(std::string_view name, const std::function<void()>& write);

  Path folder_;
  Progress& progress_;
  Report report_;
  std::ofstream metrics_;
  uintmax_t metrics_bytes_ = 0;  // The sound start of the file. Whatever follows it is cut off.
  std::string unwritten_metrics_;
  std::optional<TensorBoardLog> tensorboard_;
  std::set<std::string_view> failing_;
  std::chrono::steady_clock::time_point next_report_;
};

}  // namespace tonic
