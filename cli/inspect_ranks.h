#pragma once

#include <string>

#include "model/model.h"
#include "train/trainer.h"

namespace tonic {

// What each of several devices would hold and send: in training with AdamW and `plan` at each of ZeRO's
// stages, and in serving `whole` by tensor parallelism.
std::string describe_ranks(int count, const Model& whole, DType dtype, StepPlan plan);

}  // namespace tonic
