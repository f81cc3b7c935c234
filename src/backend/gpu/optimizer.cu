// The gradient's norm and AdamW, over flat runs of floats.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kThreads = 256;

// These tensors are views into flat buffers, so they may start anywhere.
bool in_fours(std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [](const Tensor& tensor) {
    return tensor.count() % 4 == 0 && tensor.offset % (4 * size_of(tensor.dtype)) == 0;
  });
}

template <int N>
__global__ void sum_squares(const float* x, int64_t count, float* partials) {
  begin_kernel();
  float sum = 0;
#pragma unroll 4
  for (int64_t i = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N; i < count;
       i += gridDim.x * kThreads * N) {
    const Floats<N> values = load<N>(x + i);
    sum = add_dot(sum, values, values);
  }
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void root_of_sum(const float* partials, int count, float* out) {
  begin_kernel();
  float sum = 0;
  for_my_columns<1>(count, [&](int i) { sum += partials[i]; });
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) *out = sqrtf(sum);
}

template <int N>
__global__ void adamw(const AdamControls* all_controls, const float* gradient_norm, float* gradient,
                      float* first, float* second, float* master, Bf16* weight, int64_t count, bool decays) {
  // Products load their weights ahead of their wait, so the one kernel that writes weights admits no other
  // early.
  wait_for_earlier_kernels();
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  if (at >= count) return;

  const AdamControls controls = *all_controls;
  const float norm = *gradient_norm;
  const Floats<N> g = load<N>(gradient + at) * fminf(1, controls.max_gradient_norm / (norm + 1e-6F));
  const Floats<N> m = load<N>(first + at) * controls.beta1 + g * (1 - controls.beta1);
  const Floats<N> v = load<N>(second + at) * controls.beta2 + g * g * (1 - controls.beta2);
  const Floats<N> kept =
      load<N>(master + at) * (decays ? 1 - controls.learning_rate * controls.weight_decay : 1);
  store(gradient + at, Floats<N>{});
  if (!isfinite(norm)) return;

  const float rate = controls.learning_rate / controls.first_correction;
  const float unbias = 1 / controls.second_correction;
  const Floats<N> updated =
      each<N>([&](int i) { return kept[i] - rate * m[i] / (sqrtf(v[i] * unbias) + controls.eps); });
  store(first + at, m);
  store(second + at, v);
  store(master + at, updated);
  if (weight != nullptr) store(weight + at, updated);
}

}  // namespace

Kernel prepare(const Device& device, const GradientNorm& op) {
  const int count = 8 * device.multiprocessors;
  return in_turn(
      count * size_of(DType::f32),
      {bind_kernel("gradient_norm", device, in_fours({op.x}) ? sum_squares<4> : sum_squares<1>,
                   {blocks(count), kThreads}, op.x, op.x.count(), Workspace{}),
       bind_kernel("root_of_sum", device, root_of_sum, {blocks(1), kThreads}, Workspace{}, count, op.out)});
}

Kernel prepare(const Device& device, const AdamW& op) {
  const bool wide = in_fours({op.gradient, op.first, op.second, op.master, op.weight});
  const int64_t count = op.master.count();
  return bind_kernel("adamw", device, wide ? adamw<4> : adamw<1>,
                     {blocks(ceil_div(count, kThreads * (wide ? 4 : 1))), kThreads}, op.controls,
                     op.gradient_norm, op.gradient, op.first, op.second, op.master, op.weight, count,
                     op.decays);
}

}  // namespace tonic::gpu
