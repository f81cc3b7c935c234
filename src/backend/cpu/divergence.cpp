// Distillation's loss, a row to a task. Its sums run along the row, in double.

#include "ops/divergence.h"

#include <algorithm>

#include "backend/cpu/kernels.h"
#include "core/floats.h"

namespace tonic::cpu::scalar {
namespace {

template <class T>
void diverge_row(const Divergence& op, int64_t t, float* slopes) {
  const int64_t width = op.logits.cols;
  T* logits = op.logits.data<T>() + t * width;
  float& score = op.scores.data<float>()[t];
  if (op.targets.data<int32_t>()[t] < 0) {
    score = 0;
    if (op.gradient_scale) std::fill_n(logits, width, T(0.0F));
    return;
  }
  const T* teacher = op.teacher_logits.data<T>() + t * op.teacher_logits.cols;
  const float sharpness = 1 / op.temperature;
  const float log_sum = op.log_sums.data<float>()[t];
  const float teacher_log_sum = op.teacher_log_sums.data<float>()[t];
  const auto log_p = [&](int64_t token) { return static_cast<float>(logits[token]) * sharpness - log_sum; };

  double value = 0;
  double slope = 0;
  for (int64_t token = 0; token < width; ++token) {
    const float log_q = static_cast<float>(teacher[token]) * sharpness - teacher_log_sum;
    const DivergenceTerm term = divergence_term(log_p(token), log_q, op.beta);
    value += term.value;
    slope += slopes[token] = term.slope;
  }
  score = static_cast<float>(-value);
  if (!op.gradient_scale) return;

  const float scale = op.gradient_scale.data<float>()[op.gradient_scale.rows == 1 ? 0 : t] * sharpness;
  for (int64_t token = 0; token < width; ++token)
    logits[token] = T(scale * (slopes[token] - expf(log_p(token)) * static_cast<float>(slope)));
}

}  // namespace

void run(const Divergence& op, Job& job) {
  const auto scratch = job.per_worker<float>(1, op.logits.cols);
  job.for_each_row(op.logits.rows, op.logits.cols, [&](int64_t t, int worker) {
    (op.logits.dtype == DType::bf16 ? diverge_row<Bf16> : diverge_row<float>)(op, t, scratch[worker].data);
  });
}

}  // namespace tonic::cpu::scalar
