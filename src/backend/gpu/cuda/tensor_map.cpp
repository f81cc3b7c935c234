#include "backend/gpu/cuda/tensor_map.h"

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

}  // namespace

TensorMap::TensorMap(const BoxesOf& boxes)
    : box_bytes(boxes.rows * kBoxBytes),
      abreast(boxes.abreast),
      boxes_divide_rows(boxes.tensor.row_bytes() % kBoxBytes == 0) {
  static auto* const encode = find_encoder();
  const Tensor& tensor = boxes.tensor;
  const cuuint64_t row_bytes = tensor.row_bytes();
  const cuuint64_t width = boxes_divide_rows ? kBoxBytes : row_bytes;
  const cuuint64_t extents[] = {width, static_cast<cuuint64_t>(tensor.rows), row_bytes / width};
  const cuuint64_t strides[] = {row_bytes, width};
  const cuuint32_t box[] = {kBoxBytes, static_cast<cuuint32_t>(boxes.rows),
                            static_cast<cuuint32_t>(boxes_divide_rows ? abreast : 1)};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, tensor.data(), extents, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail("CUDA could not map {}: error {}", tensor.describe(), static_cast<int>(status));
}

}  // namespace tonic::gpu
