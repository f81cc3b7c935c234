#pragma once

#include "ops/backend.h"

namespace tonic {

// The memory half of a back end whose kernels run in this process, as they are launched.
class HostBackend : public Backend {
 public:
  int64_t free_bytes() const override;
  DeviceMemory allocate(int64_t bytes) override;
  void upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) override;
  void download(const Tensor& source, void* target) override;
};

}  // namespace tonic
