#pragma once

#include "checkpoint/model_config.h"

namespace tonic {

// Files of one family may divide a parameter among tensors in more than one way. This gives them the family's
// parts() where they have all of a layer's experts in one tensor, or a convolution's filter in other pieces.
void regroup_tensors(TensorFiles& files, const ModelConfig& config);

}  // namespace tonic
