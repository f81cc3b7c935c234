#pragma once

// Softmax and the loss. A row is never split between threads, and its exponentials are taken once.

#include <cmath>

#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// A row's softmax, before it is normalised.
struct RowWeights {
  float* weights;  // e^((x - peak) * sharpness), in scratch that is whole vectors long.
  int64_t width;
  float peak;
  float sum;

  template <class T>
  RowWeights(const T* x, int64_t width, float* scratch, float sharpness = 1)
      : weights(scratch), width(width) {
    const auto padded = [=](int64_t i, int64_t count) {
      return first_lanes(load(x + i, count), count, kNoPeak);
    };
    peak = max_of(reduce(0, width, splat(kNoPeak), padded, [](Floats a, Floats b) { return max(a, b); }));
    sum = sum_over(width, [=, shift = splat(peak)](int64_t i, int64_t count) {
      const Floats weight = first_lanes(exp((load(x + i, count) - shift) * sharpness), count);
      store(scratch + i, weight);
      return weight;
    });
  }

  template <class T>
  void write(float factor, T* out) const {
    for_each_vector(width, [=, row = weights](int64_t i, int64_t count) {
      store(out + i, load(row + i) * factor, count);
    });
  }
};

template <class T>
void run(const Softmax& op, Job& job) {
  const auto scratch = job.per_worker<float>(1, op.x.cols);
  job.for_each_row(op.x.rows, op.x.cols, [&](int64_t t, int worker) {
    const RowWeights row(row_of<T>(op.x, t), op.x.cols, scratch[worker].data);
    row.write(row.sum == 0 ? 0 : 1 / row.sum, row_of<T>(op.out, t));
  });
}

template <class T>
void run(const SoftmaxGrad& op, Job& job) {
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int) {
    const int64_t width = op.out.cols;
    const T* d_out = row_of<T>(op.d_out, t);
    const T* out = row_of<T>(op.out, t);
    T* d_x = row_of<T>(op.d_x, t);
    const float mean = dot(d_out, out, width);
    for_each_vector(width, [=](int64_t i, int64_t count) {
      store(d_x + i, (load(d_out + i, count) - mean) * load(out + i, count), count);
    });
  });
}

template <class T>
void run(const CrossEntropy& op, Job& job) {
  const auto scratch = job.per_worker<float>(1, op.logits.cols);
  const float sharpness = 1 / op.temperature;
  job.for_each_row(op.logits.rows, op.logits.cols, [&](int64_t t, int worker) {
    T* logits = row_of<T>(op.logits, t);
    const RowWeights row(logits, op.logits.cols, scratch[worker].data, sharpness);
    const float log_sum = row.peak * sharpness + logf(row.sum);

    const int32_t target = op.targets.data<int32_t>()[t];
    op.logprobs.data<float>()[t] = target < 0 ? 0 : static_cast<float>(logits[target]) * sharpness - log_sum;
    if (op.log_sums) op.log_sums.data<float>()[t] = log_sum;
    if (!op.gradient_scale) return;
    if (target < 0) {
      std::memset(logits, 0, op.logits.cols * sizeof(T));
      return;
    }
    const float scale = op.gradient_scale.data<float>()[op.gradient_scale.rows == 1 ? 0 : t] * sharpness;
    const float d_log_sum = 1 + 2 * op.z_loss * log_sum;
    row.write(scale * d_log_sum / row.sum, logits);
    logits[target] = T((row.weights[target] / row.sum * d_log_sum - 1) * scale);
  });
}

}  // namespace tonic::cpu::TONIC_ISA
