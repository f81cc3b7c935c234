#include "api/call.h"

#include <mutex>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "core/error.h"
#include "program/executable.h"

struct tonic_device {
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

}  // namespace

Tensor Call::bind(const Operand& operand, int row_axes, bool is_read, bool is_written) {
  if (!operand) return {};
  if (is_written) operand.writable();
  const int64_t cols =
      std::reduce(operand.sizes().end() - row_axes, operand.sizes().end(), int64_t{1}, std::multiplies{});
  const int64_t rows = operand.count() / cols;
  if (operand.is_row_major()) return operand.memory().view(0, rows, cols);

  Tensor dense = program_.temporary(operand.dtype(), rows, cols);
  if (is_read) program_.emit(operand.gather_into(dense));
  if (is_written) copies_back_.push_back(operand.scatter_from(dense));
  return dense;
}

tonic_status Call::run(std::string_view name, tonic_call* where, const std::function<void(Call&)>& describe) {
  return guarded(name, [&] {
    require(where != nullptr && where->device != nullptr, "the call has no device");
    Call call;
    describe(call);
    for (const Relayout& copy : call.copies_back_) call.program_.emit(copy);

    const std::scoped_lock lock(where->device->in_use);
    Executable executable(*where->device->backend, call.program_);
    size_t bytes = executable.arena_bytes() + Backend::kAlignment;
    if (where->workspace == nullptr || where->workspace_bytes < bytes) {
      where->workspace_bytes = bytes;
      return TONIC_NEEDS_WORKSPACE;
    }
    void* arena = where->workspace;
    executable.bind(
        static_cast<std::byte*>(std::align(Backend::kAlignment, executable.arena_bytes(), arena, bytes)));
    executable.run();
    return TONIC_OK;
  });
}

extern "C" tonic_status tonic_open(tonic_device_kind kind, int32_t threads, tonic_device** device) {
  return guarded("open", [&] {
    require(device != nullptr, "there is nowhere to put the device");
    require(kind == TONIC_CPU, "the kernel library runs only on the CPU");
    *device = new tonic_device{open_cpu_backend(threads, supported_cpu_isas().front())};
    return TONIC_OK;
  });
}

extern "C" void tonic_close(tonic_device* device) { delete device; }

extern "C" const char* tonic_last_error() { return last_error.c_str(); }

}  // namespace tonic::api
