#pragma once

#include "train/run/data_parallel.h"
#include "train/run/state.h"

namespace tonic {

// How the program around a run asks it to save and stop after a step.
class StopRequests {
 public:
  virtual ~StopRequests() = default;

  // Called before the first step. Until then there is nothing to save.
  virtual void start_listening() = 0;

  // The number of the signal that asked, or zero.
  virtual int received() const = 0;
};

struct TrainingOutcome {
  Path folder;
  RunState state;
  int stop_signal;  // The signal that ended the run early, or zero.
  double unigram_entropy;
};

// Starts the job, or resumes it from the newest checkpoint in its folder, and reports on standard error.
// Whatever is wrong with the job is refused before the folder changes. This is for the leading rank: the
// others call DataParallel::follow().
TrainingOutcome run_training(const RankContext& rank, TrainingJob job, StopRequests& stops);

}  // namespace tonic
