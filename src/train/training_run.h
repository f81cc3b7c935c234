#pragma once

#include "train/run_state.h"

namespace tonic {

struct TrainingOutcome {
  RunState state;
  int stop_signal;  // The signal that ended the run early, or zero.
  double unigram_entropy;
};

// Starts the job, or resumes it from the newest checkpoint in its folder, and reports on standard error.
// Whatever is wrong with the job is refused before the folder changes.
TrainingOutcome run_training(Backend& backend, TrainingJob job);

}  // namespace tonic
