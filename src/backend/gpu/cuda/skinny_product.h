#pragma once

// The kernels behind a Projection.

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// A dense product of so few tokens that it is a stream of weights.
bool suits_skinny_product(const Linear& op);

// Whether that kernel can also take the norm and the quantization, and the rotation.
bool folds_input(const Projection& op);
bool folds_rotation(const Projection& op);

// For an op with no other parts than those.
Kernel prepare_skinny_product(const Device& device, const Projection& op);

// The first two parts alone, for any number of tokens. The norm may be absent.
bool suits_quantize_input(const Projection& op);
Kernel prepare_quantize_input(const Device& device, const Projection& op);

}  // namespace tonic::gpu
