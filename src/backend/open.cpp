#include "backend/open.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/open_gpu.h"
#include "backend/ref/reference.h"
#include "core/error.h"

namespace tonic {

std::string gpu_kind() {
#ifdef TONIC_WITH_HIP
  return "hip";
#else
  return "cuda";
#endif
}

std::unique_ptr<Backend> open_backend(std::string_view device, int threads) {
#if defined(TONIC_WITH_CUDA) || defined(TONIC_WITH_HIP)
  if (device == gpu_kind() || (device == "auto" && gpu_present())) return open_gpu_backend();
#endif
  if (device == "cpu" || device == "auto") return open_cpu_backend(threads, supported_cpu_isas().front());
  if (device == "reference") return open_reference_backend();
  fail("this build of Tonic has no {} back end", device);
}

}  // namespace tonic
