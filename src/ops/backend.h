#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "ops/op.h"

namespace tonic {

struct DeviceInfo {
  std::string kind;         // As --device spells it.
  std::string description;  // "NVIDIA H100 80GB HBM3"

  // Device memory is the process's own memory.
  bool is_host = false;

  // It has GEMMs of FP8 by FP8 for weights with a scale for each row, and for those in blocks.
  bool fp8_gemms = false;
  bool block_fp8_gemms = false;

  // A dense LinearWeightGrad can add to a bf16 gradient as it stands.
  bool bf16_weight_gradients = false;

  // The device memory that the driver and its libraries take for a process, beside what it allocates.
  int64_t runtime_bytes = 0;

  // The card, driver and libraries that the kernels' results depend on. A device that names them is checked
  // the first time that they meet: see runtime/device_check.h.
  std::string platform{};

  // Whether such a weight's activations are quantized first. Otherwise they stay as they are, and the weight
  // is widened. A device does one or the other, for any number of rows.
  bool multiplies_in_fp8(const Encoding& weight) const {
    return weight.fp8_activations && (weight.is_grouped() ? block_fp8_gemms : fp8_gemms);
  }
};

// An op bound to the code that will run it.
struct Kernel {
  std::string name;

  // Enqueues the work; it neither allocates nor waits. The workspace holds anything on entry.
  std::function<void(std::byte* workspace)> launch;
  int64_t workspace_bytes = 0;

  // The kernels that give this one's bits and can be avoided together, as others stand behind them. Empty for
  // a kernel of last resort.
  std::string_view family{};
};

using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// One device and its queue of work, which runs in the order given. For one thread at a time.
class Backend {
 public:
  // Of every allocation, and so of every Storage and workspace. A slice may be aligned only to its dtype.
  static constexpr int64_t kAlignment = 256;

  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual int64_t free_bytes() const = 0;

  // Zeroed memory.
  virtual DeviceMemory allocate(int64_t bytes) = 0;

  // The size of a weight in this back end's packed order.
  virtual int64_t packed_bytes(const Tensor& weight) const { return weight.bytes(); }

  // Copies row-major host data into some rows of `target`, packing them if it is packed. The source may be
  // reused at once, and need not be aligned.
  virtual void upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) = 0;
  void upload(const Tensor& target, const void* source) { upload_rows(target, 0, target.rows, source); }

  // Waits for earlier work. The source is not packed.
  virtual void download(const Tensor& source, void* target) = 0;

  // Host memory that enqueue_copy() can reach.
  virtual DeviceMemory allocate_pinned(int64_t bytes) { return allocate(bytes); }

  // Copies whole 32-bit words between device memory and pinned memory, without waiting. Neither side is the
  // host's to touch until a later mark() has been waited for.
  virtual void enqueue_copy(std::byte* target, const std::byte* source, int64_t bytes) {
    std::memcpy(target, source, bytes);
  }

  // A function that waits for the work enqueued so far, and for none that comes later.
  virtual std::function<void()> mark();

  // Whether prepare() has one kernel for this op of ops/fused.h.
  virtual bool can_fuse(const Op& /*fused*/) const { return false; }

  // Chooses a kernel for an op that has passed check(), or throws an Error that says why there is none.
  virtual Kernel prepare(const Op& op) = 0;

  // From now on prepare() passes over this family of kernels, or refuses the ops of this kernel.
  virtual void avoid(std::string_view /*family_or_kernel*/) {}

  // The next time that prepare() has only a slow kernel for attention, it says so on standard error.
  virtual void warn_of_slow_attention() {}

  // A function that repeats the given launches as cheaply as the device allows. It does not run them.
  virtual std::function<void()> capture(std::function<void()> launches) { return launches; }

  // Kernels that are prepared from now on join another program's queue, among kernels that are not ours.
  virtual void borrow_stream(void* /*stream*/) {}

  virtual void synchronize() {}
};

}  // namespace tonic
