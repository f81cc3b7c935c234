#pragma once

#include <cuda.h>

#include "ops/tensor.h"

namespace tonic::gpu {

// The copy engine moves boxes this wide, swizzled as wgmma expects them.
constexpr int kBoxBytes = 128;

struct BoxesOf {
  Tensor tensor;
  int rows;
};

// Describes a tensor to the copy engine, in boxes of kBoxBytes by some rows. Whatever lies outside reads as
// zero.
struct TensorMap {
  CUtensorMap map;

  explicit TensorMap(const BoxesOf& boxes);
};

}  // namespace tonic::gpu
