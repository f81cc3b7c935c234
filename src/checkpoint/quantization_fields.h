#pragma once

// The `quantization_config` of config.json.

#include <optional>
#include <span>
#include <string>

#include "checkpoint/config_reader.h"

namespace tonic {

// The part of a matrix that one FP8 scale covers.
struct ScaleBlock {
  int64_t rows;
  int64_t cols;
};

// The only size of block that the kernels of other programs take.
constexpr ScaleBlock kFp8Block{128, 128};

// Refuses any scheme but FP8 and MXFP4. Returns the size of FP8's blocks, if it has any: every other layout
// shows in the tensors themselves.
std::optional<ScaleBlock> read_quantization(ConfigReader quantization);

// compressed-tensors' FP8 with a scale for each row and dynamic activations, on all but some modules.
Json fp8_row_quantization(std::span<const std::string> ignored_modules);

// Likewise with a scale for each kFp8Block, in the format of DeepSeek-V3 and Qwen3.
Json fp8_block_quantization(std::span<const std::string> ignored_modules);

}  // namespace tonic
