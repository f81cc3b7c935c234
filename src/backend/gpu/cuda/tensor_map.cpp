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

TensorMap::TensorMap(const BoxesOf& boxes) {
  static auto* const encode = find_encoder();
  const Tensor& tensor = boxes.tensor;
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(tensor.row_bytes()),
                                static_cast<cuuint64_t>(tensor.rows)};
  const cuuint32_t box[] = {kBoxBytes, static_cast<cuuint32_t>(boxes.rows)};
  const cuuint32_t steps[] = {1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, tensor.data(), extents, /*strides=*/extents, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail("CUDA could not map {}: error {}", tensor.describe(), static_cast<int>(status));
}

}  // namespace tonic::gpu
