#include "api/call.h"

#include <mutex>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/open_gpu.h"
#include "core/error.h"
#include "program/executable.h"

struct tonic_device {
  tonic_device_kind kind;
  std::unique_ptr<tonic::Backend> backend;
  std::mutex in_use;
};

namespace tonic::api {
namespace {

thread_local std::string last_error;

template <class Work>
tonic_status guarded(std::string_view name, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    last_error = fmt::format("{}: {}", name, error.what());
    return dynamic_cast<const Error*>(&error) != nullptr ? TONIC_INVALID : TONIC_FAILED;
  }
}

std::unique_ptr<Backend> open_backend_of(tonic_device_kind kind, int threads) {
  if (kind == TONIC_CPU) return open_cpu_backend(threads, supported_cpu_isas().front());
#ifdef TONIC_WITH_CUDA
  if (kind == TONIC_CUDA) return open_gpu_backend();
#endif
#ifdef TONIC_WITH_HIP
  if (kind == TONIC_HIP) return open_gpu_backend();
#endif
  if (kind == TONIC_HIP)
    fail("this build of the library has no kernels for AMD GPUs: build it with TONIC_HIP=ON");
  fail("this build of the library has no kernels for NVIDIA GPUs: build it with TONIC_CUDA=ON");
}

}  // namespace

Tensor Call::bind(const Operand& operand, int row_axes, bool is_read, bool is_written) {
  if (!operand) return {};
  operand.on(device_);
  if (is_written) operand.writable();
  const int64_t cols =
      std::reduce(operand.sizes().end() - row_axes, operand.sizes().end(), int64_t{1}, std::multiplies{});
  const int64_t rows = operand.count() / cols;
  if (operand.is_matrix()) return operand.memory().view(0, rows, cols);

  Tensor dense = program_.temporary(operand.dtype(), rows, cols);
  if (is_read) program_.emit(operand.gather_into(dense));
  if (is_written) copies_back_.push_back(operand.scatter_from(dense));
  return dense;
}

std::pair<Tensor, HeadLayout> Call::heads_in(const Operand& operand) {
  const HeadLayout layout = operand.on(device_).head_layout();
  return {layout ? operand.memory() : in(operand, 2), layout};
}

tonic_status Call::run(std::string_view name, tonic_call* where, const std::function<void(Call&)>& describe) {
  return guarded(name, [&] {
    require(where != nullptr && where->device != nullptr, "the call has no device");
    Call call(where->device->kind);
    describe(call);
    for (const Relayout& copy : call.copies_back_) call.program_.emit(copy);

    const std::scoped_lock lock(where->device->in_use);
    where->device->backend->borrow_stream(where->stream);
    Executable executable(*where->device->backend, call.program_);
    size_t bytes = executable.arena_bytes() + Backend::kAlignment;
    if (where->workspace == nullptr || where->workspace_bytes < bytes) {
      where->workspace_bytes = bytes;
      return TONIC_NEEDS_WORKSPACE;
    }
    void* arena = where->workspace;
    executable.bind(
        static_cast<std::byte*>(std::align(Backend::kAlignment, executable.arena_bytes(), arena, bytes)));
    const auto launch = [&] {
      executable.run();
      return TONIC_OK;
    };
    return guarded(name, launch) == TONIC_OK ? TONIC_OK : TONIC_FAILED;
  });
}

extern "C" tonic_status tonic_open(tonic_device_kind kind, int32_t threads, tonic_device** device) {
  return guarded("open", [&] {
    require(device != nullptr, "there is nowhere to put the device");
    require(kind == TONIC_CPU || kind == TONIC_CUDA || kind == TONIC_HIP, "there is no device of kind {}",
            static_cast<int>(kind));
    *device = new tonic_device{kind, open_backend_of(kind, threads)};
    return TONIC_OK;
  });
}

extern "C" void tonic_close(tonic_device* device) { delete device; }

extern "C" const char* tonic_last_error() { return last_error.c_str(); }

}  // namespace tonic::api
