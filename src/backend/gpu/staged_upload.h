#pragma once

#include <array>
#include <functional>

#include "core/thread_pool.h"
#include "ops/backend.h"

namespace tonic::gpu {

// Large copies from pageable memory, such as a mapped file of weights. The driver would stage them on one
// thread, page faults included. Here several threads fill one pinned buffer while the GPU empties another.
class StagedUpload {
 public:
  static constexpr int64_t kWorthwhileBytes = 4 << 20;

  explicit StagedUpload(Backend& backend);

  // Of whole 32-bit words. Returns once the source has been read.
  void copy(std::byte* target, const std::byte* source, int64_t bytes);

 private:
  struct Buffer {
    DeviceMemory memory;
    std::function<void()> wait_until_empty = [] {};
  };

  Backend& backend_;
  ThreadPool threads_;
  std::array<Buffer, 2> buffers_;
};

}  // namespace tonic::gpu
