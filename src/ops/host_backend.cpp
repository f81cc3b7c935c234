#include "ops/host_backend.h"

#include <algorithm>

#include <sys/mman.h>

#include "core/error.h"
#include "core/host.h"
#include "core/sizes.h"

namespace tonic {

int64_t HostBackend::free_bytes() const { return available_host_bytes(); }

// Fresh pages are zero and cost nothing until they are touched, so a large KV pool is free while it is empty.
DeviceMemory HostBackend::allocate(int64_t bytes) {
  const auto length = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* address = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(address != MAP_FAILED, "cannot allocate {} of memory", format_bytes(bytes));
  madvise(address, length, MADV_HUGEPAGE);  // Streaming weights through small pages is bound by the TLB.
  return {static_cast<std::byte*>(address), [length](std::byte* memory) { munmap(memory, length); }};
}

void HostBackend::upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) {
  std::copy_n(static_cast<const std::byte*>(source), rows * target.row_bytes(),
              target.data() + first_row * target.row_bytes());
}

void HostBackend::download(const Tensor& source, void* target) {
  std::copy_n(source.data(), source.bytes(), static_cast<std::byte*>(target));
}

}  // namespace tonic
