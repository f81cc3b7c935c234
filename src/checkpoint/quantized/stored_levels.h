#pragma once

#include <functional>
#include <optional>

#include "checkpoint/quantized/schemes.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_part.h"

namespace tonic {

// A matrix that a file holds as small integers with factors for their groups.
struct StoredLevels {
  Encoding encoding;                         // The smallest that holds it in memory. Plain if none does.
  std::vector<const StoredTensor*> tensors;  // The first has the codes.
  std::function<void(int64_t row, LevelRow&)> read;  // From any thread.
};

// The part's, if it is in one of the layouts of compressed-tensors, GPTQ, AWQ, ModelOpt or GGUF. Throws
// unless all of that layout's tensors are there, in the right shapes.
std::optional<StoredLevels> find_levels(const TensorFiles& files, const StoredPart& part,
                                        const QuantizationSchemes& schemes);

}  // namespace tonic
