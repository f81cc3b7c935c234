#include "backend/gpu/cuda/card.h"

#include <charconv>

#include "backend/gpu/gpu_backend.h"
#include "backend/gpu/open_gpu.h"
#include "core/environment.h"
#include "core/error.h"

namespace tonic::gpu {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kHopperCapability = 90;
constexpr size_t kPortableSharedBytes = 99 << 10;

int multiprocessors_of(const cudaDeviceProp& properties) {
  const std::string given = text_variable("TONIC_CUDA_SMS", std::to_string(properties.multiProcessorCount));
  int count = 0;
  const char* end = given.data() + given.size();
  require(std::from_chars(given.data(), end, count).ptr == end && count >= 2,
          "TONIC_CUDA_SMS must be a whole number of at least 2, not '{}'", given);
  return count;
}

}  // namespace

Card current_card() {
  require(gpu_present(), "there is no NVIDIA GPU with a driver for CUDA {}", CUDART_VERSION / 1000);
  cudaDeviceProp properties;
  require_success(cudaGetDeviceProperties(&properties, current_gpu()), "describe the GPU");
  Card card{.name = properties.name,
            .capability = 10 * properties.major + properties.minor,
            .multiprocessors = multiprocessors_of(properties)};
  require(card.capability >= kOldestCapability,
          "the CUDA back end needs compute capability 8.0 or later, but the {} has {}.{}; use --device cpu",
          properties.name, properties.major, properties.minor);

  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, portable_kernel());
  require(status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction,
          "this build of Tonic has no code for the {} (compute capability {}.{}); build it where that card "
          "is present, or use --device cpu",
          properties.name, properties.major, properties.minor);
  require_success(status, "load a kernel");
  card.code = attributes.ptxVersion;
  require_success(cudaDriverGetVersion(&card.driver), "tell its version");
  return card;
}

// The limit belongs to the function, not to a launch, so it only ever rises.
void reserve_shared(const void* kernel, int bytes) {
  cudaFuncAttributes attributes;
  require_success(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const size_t total = bytes + attributes.sharedSizeBytes;
  require(total <= kPortableSharedBytes || attributes.ptxVersion == kHopperCapability,
          "a kernel asks for {} bytes of shared memory, but only {} are sure to exist", total,
          kPortableSharedBytes);
  if (bytes <= attributes.maxDynamicSharedSizeBytes) return;
  require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                  "reserve shared memory");
}

void require_success(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not {}: {}", action, cudaGetErrorString(status));
}

}  // namespace tonic::gpu
