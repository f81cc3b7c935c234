#pragma once

#include <cuda.h>

#include "ops/tensor.h"

namespace tonic::gpu {

struct SlicesOf {
  Tensor tensor;
  int rows;
  int cols;
};

// Describes a tensor to the copy engine in boxes that are too narrow to swizzle. Whatever lies outside it
// reads as zero.
struct SliceMap {
  CUtensorMap map;

  explicit SliceMap(const SlicesOf& slices);
};

}  // namespace tonic::gpu
