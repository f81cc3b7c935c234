#include "backend/gpu/cuda/ptx/tensor_map.h"

#include "backend/gpu/cuda/status.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

// Through the runtime, so that the program does not link to the driver and starts without one.
auto* find_encoder() {
  void* function = nullptr;
  require_success(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
      "find cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

CUtensorMap encode_boxes(const Tensor& tensor, std::initializer_list<MapAxis> axes, int64_t width,
                         cuuint32_t box_width, bool in_halves = false) {
  static auto* const encode = find_encoder();
  cuuint64_t extents[5] = {static_cast<cuuint64_t>(width)};
  cuuint64_t strides[4] = {};
  cuuint32_t box[5] = {box_width};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  cuuint32_t rank = 1;
  for (const MapAxis& axis : axes) {
    extents[rank] = axis.extent;
    strides[rank - 1] = axis.stride;
    box[rank++] = axis.box;
  }
  const bool is_slice = box_width < kBoxBytes || in_halves;
  CUtensorMap map;
  const CUresult status =
      encode(&map, in_halves ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, rank,
             tensor.data(), extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             is_slice ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             is_slice ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail("CUDA could not map {}: error {}", tensor.describe(), static_cast<int>(status));
  return map;
}

}  // namespace

CUtensorMap encode_map(const Tensor& tensor, std::initializer_list<MapAxis> axes, int64_t width) {
  return encode_boxes(tensor, axes, width, kBoxBytes);
}

CUtensorMap encode_unswizzled_map(const Tensor& tensor, std::initializer_list<MapAxis> axes, int box_bytes) {
  return encode_boxes(tensor, axes, tensor.row_bytes() / 2, box_bytes / 2, /*in_halves=*/true);
}

TensorMap::TensorMap(const BoxesOf& boxes)
    : box_bytes(boxes.rows * kBoxBytes),
      abreast(boxes.abreast),
      boxes_divide_rows(boxes.tensor.row_bytes() % kBoxBytes == 0) {
  const int64_t row_bytes = boxes.tensor.row_bytes();
  const int64_t width = boxes_divide_rows ? kBoxBytes : row_bytes;
  map = encode_map(boxes.tensor,
                   {{.extent = boxes.tensor.rows, .stride = row_bytes, .box = boxes.rows},
                    {.extent = row_bytes / width, .stride = width, .box = boxes_divide_rows ? abreast : 1}},
                   width);
}

SliceMap::SliceMap(const SlicesOf& slices) {
  const auto& [tensor, rows, cols] = slices;
  map = encode_boxes(tensor, {{.extent = tensor.rows, .stride = tensor.row_bytes(), .box = rows}},
                     tensor.row_bytes(), cols * size_of(tensor.dtype));
}

}  // namespace tonic::gpu
