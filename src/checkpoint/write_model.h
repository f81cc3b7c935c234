#pragma once

#include "checkpoint/model_config.h"
#include "checkpoint/quantized/grid.h"
#include "checkpoint/row_blocks.h"

namespace tonic {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

// Writes the configuration and the weights into an existing folder: model.safetensors, or shards and their
// index if the tensors take more than `shard_bytes`. A tensor is never split, nor parted from its scales.
// Throws, naming the tensor, at a weight that is not finite. A format with integers needs `round`.
void write_model(const Path& folder, const ModelConfig& config, WeightFormat format,
                 const RowReader& read_rows, int64_t shard_bytes = kDefaultShardBytes,
                 const Rounder& round = {});

// The share of the projections' weights that a folder in this format quantizes. Other programs load such
// weights only for plain [outputs, inputs] matrices, and groups only where they divide them, so the rest stay
// in bf16.
double quantized_share(const ModelConfig& config, WeightFormat format);

}  // namespace tonic
