#pragma once

#include "checkpoint/model_config.h"
#include "checkpoint/row_blocks.h"

namespace tonic {

// Writes the configuration and model.safetensors into an existing folder. Throws, naming the tensor, at a
// weight that is not finite.
void write_model(const Path& folder, const ModelConfig& config, WeightFormat format,
                 const RowReader& read_rows);

}  // namespace tonic
