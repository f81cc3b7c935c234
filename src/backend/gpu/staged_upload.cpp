#include "backend/gpu/staged_upload.h"

#include <algorithm>
#include <cstring>

#include "core/host.h"
#include "core/sizes.h"

namespace tonic::gpu {
namespace {

constexpr int64_t kBufferBytes = 32 << 20;
constexpr int64_t kTaskBytes = 2 << 20;
constexpr int kMostThreads = kBufferBytes / kTaskBytes;

}  // namespace

StagedUpload::StagedUpload(Backend& backend)
    : backend_(backend), threads_(std::min(usable_cores(), kMostThreads)) {
  for (Buffer& buffer : buffers_) buffer.memory = backend.allocate_pinned(kBufferBytes);
}

void StagedUpload::copy(std::byte* target, const std::byte* source, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kBufferBytes) {
    const int64_t count = std::min(bytes - done, kBufferBytes);
    Buffer& buffer = buffers_.front();
    buffer.wait_until_empty();
    threads_.for_each(ceil_div(count, kTaskBytes), [&](int64_t task, int) {
      const int64_t first = task * kTaskBytes;
      std::memcpy(buffer.memory.get() + first, source + done + first, std::min(count - first, kTaskBytes));
    });
    backend_.enqueue_copy(target + done, buffer.memory.get(), count);
    buffer.wait_until_empty = backend_.mark();
    std::swap(buffers_.front(), buffers_.back());
  }
}

}  // namespace tonic::gpu
