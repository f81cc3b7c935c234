#pragma once

#include <functional>

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// out = a b * scale + addend * addend_scale, after any transposition, for each of the stacked matrices.
struct BatchedGemm {
  Tensor a;
  bool transpose_a;
  Tensor b;
  bool transpose_b;
  Tensor out;
  int64_t matrices;
  float scale = 1;
  Tensor addend;  // Optional.
  float addend_scale = 0;
};

// In plain float arithmetic.
Kernel prepare(const Device& device, const BatchedGemm& product);

// With a vendor's own products.
Kernel prepare(const Device& device, const Orthogonalise& op,
               const std::function<Kernel(const BatchedGemm&)>& multiply);

}  // namespace tonic::gpu
