#include "device_flags.h"

#include "backend/open.h"
#include "core/error.h"
#include "core/sizes.h"

namespace tonic {

std::unique_ptr<Backend> open_device(const DeviceFlags& flags) {
  std::unique_ptr<Backend> backend = open_backend(flags.device, flags.threads);
  fmt::print(stderr, "Device: {} ({})\n", backend->info().kind, backend->info().description);
  return backend;
}

void require_memory(const Backend& backend, int64_t bytes, std::string_view purpose) {
  const int64_t free = backend.free_bytes();
  require(bytes <= free, "{} needs {} of memory, but the {} device has {} free", purpose, format_bytes(bytes),
          backend.info().kind, format_bytes(free));
}

}  // namespace tonic
