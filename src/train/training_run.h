#pragma once

#include "train/run_state.h"
#include "train/team.h"

namespace tonic {

struct TrainingOutcome {
  RunState state;
  int stop_signal;  // The signal that ended the run early, or zero.
  double unigram_entropy;
};

// Starts the job, or resumes it from the newest checkpoint in its folder, and reports on standard error.
// Whatever is wrong with the job is refused before the folder changes. This is for the leading rank: the
// others call Team::follow().
TrainingOutcome run_training(const Workplace& place, TrainingJob job);

}  // namespace tonic
