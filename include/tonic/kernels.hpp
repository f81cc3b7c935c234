// tonic/kernels.h with ownership, a workspace that grows, and exceptions. It needs C++17.
//
//   tonic::Kernels kernels;
//   kernels(tonic_softmax, tonic::view(x, TONIC_F32, {8, 64}), tonic::view(out, TONIC_F32, {8, 64}));

#pragma once

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "tonic/kernels.h"

namespace tonic {

// Row-major memory.
inline tonic_view view(const void* data, tonic_dtype dtype, std::initializer_list<int64_t> sizes,
                       tonic_device_kind device = TONIC_CPU) {
  if (sizes.size() > TONIC_MAX_RANK) throw std::invalid_argument("a view has at most four axes");
  tonic_view result{const_cast<void*>(data), dtype, device, static_cast<int32_t>(sizes.size()), {}, {}};
  int64_t stride = 1;
  for (int axis = result.rank; axis-- > 0; stride *= result.sizes[axis]) {
    result.sizes[axis] = sizes.begin()[axis];
    result.strides[axis] = stride;
  }
  return result;
}

// A device's kernels, for one thread at a time.
class Kernels {
 public:
  // Returns device memory of at least that many bytes. It is in use until the function is next called, and by
  // the work that the stream has been given by then.
  using Reserve = std::function<void*(size_t bytes)>;

  // The CPU.
  explicit Kernels(int threads = 0)
      : Kernels(TONIC_CPU, threads, nullptr, [memory = std::vector<std::byte>()](size_t bytes) mutable {
          memory.assign(bytes, {});
          return memory.data();
        }) {}

  // The current GPU, on a cudaStream_t or hipStream_t.
  Kernels(void* stream, Reserve reserve, tonic_device_kind kind = TONIC_CUDA)
      : Kernels(kind, 0, stream, std::move(reserve)) {}

  // Calls any kernel of tonic/kernels.h with the arguments that follow its tonic_call.
  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, const Arguments&... arguments) {
    tonic_call call = call_;
    tonic_status status = kernel(&call, arguments...);
    if (status == TONIC_NEEDS_WORKSPACE) {
      call_.workspace = nullptr;  // In case reserving throws.
      call.workspace = reserve_(call.workspace_bytes);
      call_ = call;
      status = kernel(&call, arguments...);
    }
    check(status);
  }

 private:
  Kernels(tonic_device_kind kind, int threads, void* stream, Reserve reserve)
      : call_{nullptr, stream, nullptr, 0}, reserve_(std::move(reserve)) {
    check(tonic_open(kind, threads, &call_.device));
    device_.reset(call_.device);
  }

  static void check(tonic_status status) {
    if (status == TONIC_INVALID) throw std::invalid_argument(tonic_last_error());
    if (status == TONIC_NEEDS_WORKSPACE) throw std::bad_alloc();
    if (status != TONIC_OK) throw std::runtime_error(tonic_last_error());
  }

  std::unique_ptr<tonic_device, void (*)(tonic_device*)> device_{nullptr, tonic_close};
  tonic_call call_;
  Reserve reserve_;
};

}  // namespace tonic
