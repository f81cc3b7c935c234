#include <memory>

#include "backend/gpu/cuda/gemm/trial.h"
#include "backend/gpu/launch.cuh"
#include "core/random.h"

namespace tonic::gpu {
namespace {

// Another order of summation changes about one result in a thousand after its rounding to bf16, at a depth of
// 256, and more beyond.
constexpr int64_t kSide = 256;

constexpr int kThreads = 256;

template <class T>
__global__ void draw(Matrix<T> target, Random random) {
  begin_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < target.rows * target.cols) target.data[index] = static_cast<T>(random.bell(index));
}

void fill(const Device& device, const Tensor& tensor, uint64_t seed) {
  const auto launch = [&](auto kernel) {
    bind_kernel("draw", device, kernel, {blocks(ceil_div(tensor.count(), kThreads)), kThreads}, tensor,
                Random(seed))
        .launch(nullptr);
  };
  if (tensor.dtype == DType::fp8) return launch(draw<Fp8>);
  tensor.dtype == DType::bf16 ? launch(draw<Bf16>) : launch(draw<float>);
}

}  // namespace

const void* portable_kernel() { return reinterpret_cast<const void*>(draw<float>); }

Linear trial_like(const Linear& op) {
  const auto like = [](const Tensor& tensor) {
    return tensor ? Tensor::unplaced(tensor.dtype, kSide, tensor.cols) : Tensor{};
  };
  return {.x = {like(op.x), op.x.encoding, like(op.x.scales)},
          .weight = {like(op.weight), op.weight.encoding, like(op.weight.scales)},
          .out = Tensor::unplaced(op.out.dtype, kSide, kSide),
          .bias = like(op.bias)};
}

bool give_same_bits(const Device& device, const Linear& trial, const Kernel& first, const Kernel& second) {
  std::vector<Tensor> tensors = {trial.x,    trial.x.scales, trial.weight, trial.weight.scales,
                                 trial.bias, trial.out};
  std::erase_if(tensors, [](const Tensor& tensor) { return !tensor; });
  const auto room_for = [](int64_t bytes) { return round_up(bytes, Backend::kAlignment); };
  int64_t bytes = room_for(std::max(first.workspace_bytes, second.workspace_bytes));
  for (const Tensor& tensor : tensors) bytes += room_for(tensor.bytes());

  std::byte* next = nullptr;
  require_success(cudaMalloc(&next, bytes), "allocate memory to try a kernel");
  const std::shared_ptr<void> memory(next, cudaFree);
  for (uint64_t seed = 0; const Tensor& tensor : tensors) {
    tensor.storage->address = std::exchange(next, next + room_for(tensor.bytes()));
    fill(device, tensor, seed++);
  }

  const auto result_of = [&, stream = static_cast<cudaStream_t>(device.stream)](const Kernel& kernel) {
    std::vector<std::byte> result(trial.out.bytes());
    require_success(cudaMemsetAsync(trial.out.data(), 0, result.size(), stream), "clear memory");
    require_success(cudaStreamSynchronize(stream), "try a kernel");  // Weights are read early.
    kernel.launch(next);
    require_success(
        cudaMemcpyAsync(result.data(), trial.out.data(), result.size(), cudaMemcpyDeviceToHost, stream),
        "copy from the GPU");
    require_success(cudaStreamSynchronize(stream), "try a kernel");
    return result;
  };
  return result_of(first) == result_of(second);
}

}  // namespace tonic::gpu
