#pragma once

// The gradient's norm and AdamW. Their tensors are float whatever the activations are.

#include <cmath>

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// Runs of a fixed length are summed in float, and the runs in order in double. Zero in a rehearsal.
inline float length_of(const Tensor& x, Job& job) {
  const int64_t runs = ceil_div(x.count(), Job::kTaskElements);
  float* squares = job.shared<float>(1, runs).data;
  job.for_each_run(x.count(), [&](int64_t first, int64_t count) {
    const float* values = x.data<float>() + first;
    squares[first / Job::kTaskElements] = dot(values, values, count);
  });
  double total = 0;
  for (int64_t run = 0; run < runs && !job.is_rehearsal(); ++run) total += squares[run];
  return static_cast<float>(std::sqrt(total));
}

template <class>
void run(const GradientNorm& op, Job& job) {
  const float length = length_of(op.x, job);
  if (!job.is_rehearsal()) *op.out.data<float>() = length;
}

// What the optimizers read from their controls.
struct Descent : AdamControls {
  explicit Descent(const auto& op) : AdamControls(*op.controls.template data<AdamControls>()) {
    const float norm = *op.gradient_norm.template data<float>();
    is_skipped = !std::isfinite(norm);
    clip = std::min(1.0F, max_gradient_norm / (norm + 1e-6F));
    kept = op.decays ? 1 - learning_rate * weight_decay : 1;
  }

  bool is_skipped;
  float clip;  // Of the gradient.
  float kept;  // Of the weight.
};

template <class>
void run(const AdamW& op, Job& job) {
  job.for_each_run(op.master.count(), [&](int64_t start, int64_t length) {
    float* gradient = op.gradient.data<float>() + start;
    const Descent controls(op);
    if (controls.is_skipped) {
      std::memset(gradient, 0, length * sizeof(float));
      return;
    }
    const float rate = controls.learning_rate / controls.first_correction;
    const float unbias = 1 / sqrtf(controls.second_correction);

    float* first = op.first.data<float>() + start;
    float* second = op.second.data<float>() + start;
    float* master = op.master.data<float>() + start;
    Bf16* weight = op.weight ? op.weight.data<Bf16>() + start : nullptr;
    for (int64_t i = 0; i < length; i += kLanes) {
      const int64_t count = length - i;
      const Floats g = load(gradient + i, count) * controls.clip;
      const Floats m = mul_add(load(first + i, count), splat(controls.beta1), g * (1 - controls.beta1));
      const Floats v = mul_add(load(second + i, count), splat(controls.beta2), g * g * (1 - controls.beta2));
      const Floats step = m * rate / mul_add(sqrt(v), splat(unbias), splat(controls.eps));
      const Floats updated = mul_add(load(master + i, count), splat(controls.kept), -step);
      store(gradient + i, Floats{}, count);
      store(first + i, m, count);
      store(second + i, v, count);
      store(master + i, updated, count);
      if (weight != nullptr) store(weight + i, updated, count);
    }
  });
}

}  // namespace tonic::cpu::TONIC_ISA
