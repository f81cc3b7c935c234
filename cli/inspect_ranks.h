#pragma once

#include <string>

#include "model/model.h"
#include "train/step/trainer.h"

namespace tonic {

// What each of several devices would hold and send: in training by `method` and `plan` at each of ZeRO's
// stages, and in serving `whole` by tensor parallelism.
std::string describe_ranks(int count, const Model& whole, Method method, StepPlan plan);

}  // namespace tonic
