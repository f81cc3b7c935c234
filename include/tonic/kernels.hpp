// tonic/kernels.h with ownership, a workspace that grows, and exceptions. It needs C++17.
//
//   tonic::Kernels kernels;
//   kernels(tonic_softmax, tonic::view(x, TONIC_F32, {rows, width}), tonic::view(out, TONIC_F32, {rows,
//   width}));

#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <vector>

#include "tonic/kernels.h"

namespace tonic {

// Row-major host memory.
inline tonic_view view(const void* data, tonic_dtype dtype, std::initializer_list<int64_t> sizes) {
  if (sizes.size() > TONIC_MAX_RANK) throw std::invalid_argument("a view has at most four axes");
  tonic_view result{const_cast<void*>(data), dtype, TONIC_CPU, static_cast<int32_t>(sizes.size()), {}, {}};
  int64_t stride = 1;
  for (int axis = result.rank; axis-- > 0; stride *= result.sizes[axis]) {
    result.sizes[axis] = sizes.begin()[axis];
    result.strides[axis] = stride;
  }
  return result;
}

// The CPU's kernels, for one thread at a time.
class Kernels {
 public:
  explicit Kernels(int threads = 0) {
    tonic_device* device = nullptr;
    check(tonic_open(TONIC_CPU, threads, &device));
    device_.reset(device);
  }

  // Calls any kernel of tonic/kernels.h with the arguments that follow its tonic_call.
  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, const Arguments&... arguments) {
    tonic_call call{device_.get(), nullptr, workspace_.data(), workspace_.size()};
    tonic_status status = kernel(&call, arguments...);
    if (status == TONIC_NEEDS_WORKSPACE) {
      workspace_.assign(call.workspace_bytes, {});
      call.workspace = workspace_.data();
      status = kernel(&call, arguments...);
    }
    check(status);
  }

 private:
  static void check(tonic_status status) {
    if (status == TONIC_INVALID) throw std::invalid_argument(tonic_last_error());
    if (status != TONIC_OK) throw std::runtime_error(tonic_last_error());
  }

  std::unique_ptr<tonic_device, void (*)(tonic_device*)> device_{nullptr, tonic_close};
  std::vector<std::byte> workspace_;
};

}  // namespace tonic
