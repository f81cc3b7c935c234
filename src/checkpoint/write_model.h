#pragma once

#include "checkpoint/model_config.h"
#include "checkpoint/row_blocks.h"

namespace tonic {

// Writes the configuration and model.safetensors into an existing folder. Throws, naming the tensor, at a
// weight that is not finite.
void write_model(const Path& folder, const ModelConfig& config, WeightFormat format,
                 const RowReader& read_rows);

// The share of the projections' weights that an FP8 folder holds in FP8. Other programs load FP8 only for
// plain [outputs, inputs] matrices, so those that a family stores otherwise stay in bf16.
double fp8_share(const ModelConfig& config);

}  // namespace tonic
