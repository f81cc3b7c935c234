#pragma once

#include "train/objective/objective.h"

namespace tonic {

// Direct preference optimization. An answer's implicit reward is beta times how much higher its
// log-probability is than under the reference, and a pair's loss is -ln sigmoid(the chosen reward - the
// rejected reward).
std::unique_ptr<Objective> preference_objective(TrainingJob& job, DataParallel& replicas);

}  // namespace tonic
