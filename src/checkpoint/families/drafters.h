#pragma once

// The published formats of drafters: DFlash, DSpark and EAGLE-3, each also in the wrapper of the speculators
// library, and the MTP head within a Qwen3.5 or Qwen3-Next checkpoint.

#include <optional>

#include "checkpoint/families/family.h"
#include "checkpoint/safetensors.h"

namespace tonic {

// Null unless the configuration is a drafter's, whose `model_type` is often that of its layers.
const Family* find_drafter_family(ConfigReader& config);

const Family& dspark_family();
const Family& mtp_family();

// The MTP head that a model would have.
ModelSpec mtp_spec(const ModelSpec& target);

// Only its files say whether a drafter has an embedding and a head, and which tokens that head is for.
void settle_drafter_tables(ModelSpec& spec, const TensorFiles& files);

}  // namespace tonic
