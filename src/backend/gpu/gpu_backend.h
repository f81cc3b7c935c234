#pragma once

#include <string_view>
#include <type_traits>

#include "backend/gpu/device.h"
#include "backend/gpu/families.h"
#include "backend/gpu/kernels/attention_problem.h"
#include "backend/gpu/runtime.h"
#include "ops/backend.h"

namespace tonic::gpu {

class StagedUpload;

using Stream = std::shared_ptr<std::remove_pointer_t<GPU_API(Stream_t)>>;
using Event = std::shared_ptr<std::remove_pointer_t<GPU_API(Event_t)>>;

int current_gpu();
Event new_event();

// What a back end does alike on either vendor's GPU: memory, copies and graphs, all on one stream. The
// vendor's own class chooses the kernels.
class GpuBackend : public Backend {
 public:
  ~GpuBackend() override;

  const DeviceInfo& info() const override { return info_; }
  int64_t free_bytes() const override;
  DeviceMemory allocate(int64_t bytes) override;
  void upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) override;
  void download(const Tensor& source, void* target) override;
  DeviceMemory allocate_pinned(int64_t bytes) override;
  void enqueue_copy(std::byte* target, const std::byte* source, int64_t bytes) override;
  std::function<void()> mark() override;
  std::function<void()> capture(std::function<void()> launches) override;
  void synchronize() override;
  void borrow_stream(void* stream) override;
  bool can_fuse(const Op& fused) const override;
  Kernel prepare(const Op& op) final;
  void avoid(std::string_view family_or_kernel) override;
  void warn_of_slow_attention() override { warns_of_slow_attention_ = true; }

  const Device& device() const { return device_; }

  bool uses_graphs() const { return uses_graphs_; }

  // From now on capture() leaves launches as they are, and the device's description says so.
  void forgo_graphs(std::string_view reason = {});

 protected:
  GpuBackend(DeviceInfo info, int multiprocessors);

  virtual Kernel choose_kernel(const Op& op) = 0;

  // Ends `steps` with the kernels that take any problem.
  Kernel general_attention(Steps& steps, const AttentionProblem& problem);

  DeviceInfo info_;
  Stream stream_;
  Device device_;
  Families families_;
  int gpu_ = current_gpu();

 private:
  std::unique_ptr<StagedUpload> staged_upload_;  // From the first large upload on.
  bool uses_graphs_ = true;
  bool warns_of_slow_attention_ = false;
};

// Has a new back end avoid the families that TONIC_AVOID_KERNELS lists.
std::unique_ptr<Backend> as_the_user_allows(std::unique_ptr<Backend> backend);

}  // namespace tonic::gpu
