#pragma once

// The optimizer's ops. Their tensors are float whatever the activations are.

#include <cmath>

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// Runs of a fixed length are summed in float, and the runs in order in double.
template <class>
void run(const GradientNorm& op, Job& job) {
  const int64_t runs = ceil_div(op.x.count(), Job::kTaskElements);
  float* squares = job.shared<float>(1, runs).data;
  job.for_each_run(op.x.count(), [&](int64_t first, int64_t count) {
    const float* x = op.x.data<float>() + first;
    squares[first / Job::kTaskElements] = dot(x, x, count);
  });
  if (job.is_rehearsal()) return;

  double total = 0;
  for (int64_t run = 0; run < runs; ++run) total += squares[run];
  *op.out.data<float>() = static_cast<float>(std::sqrt(total));
}

template <class>
void run(const AdamW& op, Job& job) {
  job.for_each_run(op.master.count(), [&](int64_t start, int64_t length) {
    float* gradient = op.gradient.data<float>() + start;
    const float norm = *op.gradient_norm.data<float>();
    if (!std::isfinite(norm)) {
      std::memset(gradient, 0, length * sizeof(float));
      return;
    }
    const AdamControls controls = *op.controls.data<AdamControls>();
    const float clip = std::min(1.0F, controls.max_gradient_norm / (norm + 1e-6F));
    const float kept = op.decays ? 1 - controls.learning_rate * controls.weight_decay : 1;
    const float rate = controls.learning_rate / controls.first_correction;
    const float unbias = 1 / sqrtf(controls.second_correction);

    float* first = op.first.data<float>() + start;
    float* second = op.second.data<float>() + start;
    float* master = op.master.data<float>() + start;
    Bf16* weight = op.weight ? op.weight.data<Bf16>() + start : nullptr;
    for (int64_t i = 0; i < length; i += kLanes) {
      const int64_t count = length - i;
      const Floats g = load(gradient + i, count) * clip;
      const Floats m = mul_add(load(first + i, count), splat(controls.beta1), g * (1 - controls.beta1));
      const Floats v = mul_add(load(second + i, count), splat(controls.beta2), g * g * (1 - controls.beta2));
      const Floats step = m * rate / mul_add(sqrt(v), splat(unbias), splat(controls.eps));
      const Floats updated = mul_add(load(master + i, count), splat(kept), -step);
      store(gradient + i, Floats{}, count);
      store(first + i, m, count);
      store(second + i, v, count);
      store(master + i, updated, count);
      if (weight != nullptr) store(weight + i, updated, count);
    }
  });
}

}  // namespace tonic::cpu::TONIC_ISA
