#pragma once

#include "backend/gpu/cuda/ptx/tensor_map.h"
#include "backend/gpu/kernels/attention_problem.h"

namespace tonic::gpu {

struct HeadBoxes {
  HeadTensor heads;
  int tokens;
};

// Describes 16-bit queries, keys or values to the copy engine, so that one copy brings one head of some
// consecutive tokens as boxes abreast. Tokens past HeadLayout::length read as zero.
struct HeadMap {
  CUtensorMap map;
  unsigned length;

  explicit HeadMap(const HeadBoxes& boxes) : length(boxes.heads.layout.length) {
    const auto& [tensor, layout, rows, heads, dim] = boxes.heads;
    const int64_t element = size_of(tensor.dtype);
    const int64_t abreast = dim * element / kBoxBytes;
    map =
        encode_map(tensor, {{.extent = layout.length, .stride = layout.token * element, .box = boxes.tokens},
                            {.extent = abreast, .stride = kBoxBytes, .box = abreast},
                            {.extent = heads, .stride = layout.head * element},
                            {.extent = rows / layout.length, .stride = layout.sequence * element}});
  }
};

}  // namespace tonic::gpu
