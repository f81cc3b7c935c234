#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "train/report/chart.h"
#include "train/report/step_record.h"

namespace tonic {

// What a report says of a run, apart from its steps.
struct RunOutline {
  struct Source {
    std::string name;
    double weight;
  };

  std::string name;
  std::string model;
  int64_t steps = 0;
  std::vector<Source> sources;
  std::vector<std::string> data_summaries;
  std::vector<std::pair<std::string, std::string>> settings;
};

enum class RunStatus : uint8_t { training, stopped, failed, finished };

// One page of HTML that loads nothing and runs no script. Its size is bounded, however long the run.
class Report {
 public:
  explicit Report(RunOutline outline);

  const RunOutline& outline() const { return outline_; }

  void add(const StepRecord& record);

  // `error` is shown for a run that has failed.
  std::string html(RunStatus status, std::string_view error = {}) const;

 private:
  std::string figures() const;
  std::string charts() const;
  std::string data_table() const;
  std::string data_summaries() const;
  std::string samples() const;

  RunOutline outline_;
  Curve loss_;
  Curve held_out_loss_;
  std::vector<Curve> source_losses_;
  Curve lr_;
  Curve grad_norm_;
  Curve tokens_s_;

  struct MeasureCurves {
    Curve training;
    Curve held_out;
  };
  std::map<std::string, MeasureCurves, std::less<>> measures_;
  std::optional<double> held_out_reward_;  // The latest.

  StepRecord first_;
  StepRecord latest_;
  StepRecord evaluated_;  // The latest with a held-out loss,
  StepRecord best_;       // and the one with the lowest.
  int64_t skipped_ = 0;
  std::deque<StepRecord> sampled_;  // The newest few, newest first.
};

}  // namespace tonic
