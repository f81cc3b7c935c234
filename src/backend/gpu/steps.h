#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "core/sizes.h"
#include "ops/backend.h"

namespace tonic::gpu {

// Makes one Kernel of several that run in turn and hand tensors on through the workspace.
class Steps {
 public:
  // A tensor that lives for one launch, and holds anything at its start.
  Tensor scratch(DType dtype, int64_t rows, int64_t cols) {
    const Tensor tensor{scratch_, scratch_->bytes, dtype, rows, cols};
    scratch_->bytes += round_up(tensor.bytes(), Backend::kAlignment);
    return tensor;
  }

  void add(Kernel kernel) { kernels_.push_back(std::move(kernel)); }

  // It has the last step's name. The steps' own workspaces share what follows the scratch tensors.
  Kernel kernel() const {
    int64_t most_bytes = 0;
    for (const Kernel& step : kernels_) most_bytes = std::max(most_bytes, step.workspace_bytes);
    const auto launch = [scratch = scratch_, kernels = kernels_](std::byte* workspace) {
      scratch->address = workspace;
      for (const Kernel& step : kernels) step.launch(workspace + scratch->bytes);
    };
    return {kernels_.back().name, launch, scratch_->bytes + most_bytes};
  }

 private:
  std::shared_ptr<Storage> scratch_ = std::make_shared<Storage>();
  std::vector<Kernel> kernels_;
};

}  // namespace tonic::gpu
