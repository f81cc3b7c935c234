#pragma once

// The gradient's norm and AdamW. Their tensors are float or bf16, whatever the activations are.

#include <cmath>

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"
#include "ops/stochastic_rounding.h"

namespace tonic::cpu::TONIC_ISA {

// Runs of a fixed length are summed in float, and the runs in order in double. Zero in a rehearsal.
template <class T>
float length_of(const Tensor& x, int64_t first_row, int64_t rows, Job& job) {
  const int64_t runs = ceil_div(rows * x.cols, Job::kTaskElements);
  float* squares = job.shared<float>(1, runs).data;
  job.for_each_run(rows * x.cols, [&](int64_t first, int64_t count) {
    const T* values = row_of<T>(x, first_row) + first;
    squares[first / Job::kTaskElements] = dot(values, values, count);
  });
  double total = 0;
  for (int64_t run = 0; run < runs && !job.is_rehearsal(); ++run) total += squares[run];
  return static_cast<float>(std::sqrt(total));
}

template <class T>
void run(const Convert& op, Job& job) {
  job.for_each_run(op.x.count(), [&](int64_t first, int64_t count) {
    const T* x = op.x.data<T>() + first;
    op.out.dtype == DType::bf16 ? copy(x, count, op.out.data<Bf16>() + first)
                                : copy(x, count, op.out.data<float>() + first);
  });
}

template <class T>
void run(const GradientNorm& op, Job& job) {
  const float length = length_of<T>(op.x, 0, op.x.rows, job);
  if (!job.is_rehearsal()) *op.out.data<float>() = length;
}

// What the optimizers read from their controls.
struct Descent : AdamControls {
  explicit Descent(const auto& op)
      : AdamControls(*op.controls.template data<AdamControls>()), first_draw(op.first_draw) {
    const float norm = *op.gradient_norm.template data<float>();
    is_skipped = !std::isfinite(norm);
    clip = std::min(1.0F, max_gradient_norm / (norm + 1e-6F));
  }

  // The share of a weight that its decay leaves.
  float kept(bool decays) const { return decays ? 1 - learning_rate * weight_decay : 1; }

  template <class State>
  TONIC_INLINE void store_state(State* tensor, int64_t at, Floats x, int64_t count,
                                StochasticRounding::Part part) const {
    if constexpr (std::is_same_v<State, Bf16>) {
      const Random draws(rounding_seed);
      for (int i = 0; i < kLanes; ++i) x[i] = StochasticRounding(draws, first_draw + at + i)(x[i], part);
    }
    store(tensor + at, x, count);
  }

  int64_t first_draw;
  bool is_skipped;
  float clip;  // Of the gradient.
};

template <class State>
void run_adamw(const AdamW& op, Job& job) {
  job.for_each_run(op.master.count(), [&](int64_t start, int64_t length) {
    State* gradient = op.gradient.data<State>();
    const Descent controls(op);
    if (controls.is_skipped) {
      std::memset(gradient + start, 0, length * sizeof(State));
      return;
    }
    const float rate = controls.learning_rate / controls.first_correction;
    const float unbias = 1 / sqrtf(controls.second_correction);
    const float kept = controls.kept(op.decays);

    State* first = op.first.data<State>();
    State* second = op.second.data<State>();
    State* master = op.master.data<State>();
    Bf16* weight = op.weight.data<Bf16>();
    for (int64_t i = start; i < start + length; i += kLanes) {
      const int64_t count = start + length - i;
      const Floats g = load(gradient + i, count) * controls.clip;
      const Floats m = mul_add(load(first + i, count), splat(controls.beta1), g * (1 - controls.beta1));
      const Floats v = mul_add(load(second + i, count), splat(controls.beta2), g * g * (1 - controls.beta2));
      const Floats step = m * rate / mul_add(sqrt(v), splat(unbias), splat(controls.eps));
      const Floats updated = mul_add(load(master + i, count), splat(kept), -step);
      store(gradient + i, Floats{}, count);
      controls.store_state(first, i, m, count, StochasticRounding::first);
      controls.store_state(second, i, v, count, StochasticRounding::second);
      controls.store_state(master, i, updated, count, StochasticRounding::master);
      if (weight != nullptr) store(weight + i, updated, count);
    }
  });
}

template <class>
void run(const AdamW& op, Job& job) {
  op.master.dtype == DType::bf16 ? run_adamw<Bf16>(op, job) : run_adamw<float>(op, job);
}

}  // namespace tonic::cpu::TONIC_ISA
