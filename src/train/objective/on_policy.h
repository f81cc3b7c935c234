#pragma once

#include "train/objective/objective.h"

namespace tonic {

// GRPO and on-policy distillation. Each step samples replies to some prompts, has them rewarded, and learns
// from them as policy_update.h says.
std::unique_ptr<Objective> on_policy_objective(TrainingJob& job, DataParallel& replicas);

}  // namespace tonic
