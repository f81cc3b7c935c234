#pragma once

#include <initializer_list>

#include <cuda.h>

#include "ops/tensor.h"

namespace tonic::gpu {

// The copy engine moves boxes this wide, swizzled as wgmma expects them.
constexpr int kBoxBytes = 128;

struct MapAxis {
  int64_t extent;
  int64_t stride;   // In bytes.
  int64_t box = 1;  // How much of the axis one copy brings.
};

// Maps the memory that starts with `tensor`. The first axis is `width` consecutive bytes; up to four follow.
CUtensorMap encode_map(const Tensor& tensor, std::initializer_list<MapAxis> axes, int64_t width = kBoxBytes);

// The same where the first axis is a whole row, counted in 16-bit elements so that a box can be 512 bytes
// wide.
CUtensorMap encode_unswizzled_map(const Tensor& tensor, std::initializer_list<MapAxis> axes, int box_bytes);

struct BoxesOf {
  Tensor tensor;
  int rows;
  int abreast = 1;  // Neighbouring boxes that one copy brings.
};

// Describes a tensor to the copy engine. Whatever lies outside it reads as zero.
//
// A thread needs about a hundred cycles to issue a copy, however small. So where the boxes divide the rows
// evenly, they are the map's third dimension, and boxes abreast are one instruction.
struct TensorMap {
  CUtensorMap map;
  int box_bytes;
  int abreast;
  bool boxes_divide_rows;

  explicit TensorMap(const BoxesOf& boxes);
};

struct SlicesOf {
  Tensor tensor;
  int rows;
  int cols;
};

// Describes a tensor to the copy engine in boxes too narrow to swizzle. What lies outside it reads as zero.
struct SliceMap {
  CUtensorMap map;

  explicit SliceMap(const SlicesOf& slices);
};

}  // namespace tonic::gpu
