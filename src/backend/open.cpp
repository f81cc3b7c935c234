#include "backend/open.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/ref/reference.h"
#include "core/error.h"

#ifdef TONIC_WITH_CUDA
#include "backend/gpu/cuda/cuda_backend.h"
#endif

namespace tonic {

std::unique_ptr<Backend> open_backend(std::string_view device, int threads) {
#ifdef TONIC_WITH_CUDA
  if (device == "cuda" || (device == "auto" && cuda_device_present())) return open_cuda_backend();
#endif
  if (device == "cpu" || device == "auto") return open_cpu_backend(threads, supported_cpu_isas().front());
  if (device == "reference") return open_reference_backend();
  fail("this build of Tonic has no {} back end", device);
}

}  // namespace tonic
