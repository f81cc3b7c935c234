#pragma once

// Our tensor-core kernels. Whether one takes an op depends on dtypes and widths alone, never on the number of
// rows, so that a model has one arithmetic.

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// The tensor copy engine moves rows whose length is a multiple of 16 bytes.
inline bool suits_wgmma(const Linear& op) {
  return op.out.dtype == DType::bf16 && op.x.row_bytes() % 16 == 0;
}

// Up to this many tokens, a product is bound by reading its weights.
constexpr int64_t kSkinnyRows = 64;

Kernel prepare_wgmma(const Device& device, const Linear& op);

// For bf16 activations.
Kernel prepare_mxfp4(const Device& device, const Linear& op);

inline bool suits_flash(DType dtype, const Heads& heads) {
  return dtype == DType::bf16 && heads.dim % 8 == 0 && heads.dim <= 128;
}

Kernel prepare_flash(const Device& device, const Attention& op);
Kernel prepare_flash(const Device& device, const AttentionGrad& op);

}  // namespace tonic::gpu
