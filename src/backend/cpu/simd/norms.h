#pragma once

// RMS and layer norms, and their gradients.

#include <cmath>

#include "backend/cpu/simd/column_sums.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

// The norm of one run of values, x.
template <class T>
class RowNorm {
 public:
  // A null `gain` is all ones, whatever the offset.
  TONIC_INLINE RowNorm(const T* x, int64_t width, const T* gain, float gain_offset, float eps,
                       bool centered = false)
      : x_(x), width_(width), gain_(gain), gain_offset_(gain_offset), centered_(centered) {
    if (centered) mean_ = mean_of([&](int64_t i, int64_t count) { return load(x + i, count); });
    const float variance = mean_of([&](int64_t i, int64_t count) {
      const Floats deviation = first_lanes(load(x + i, count) - mean_, count);
      return deviation * deviation;
    });
    factor_ = 1 / sqrtf(variance + eps);
  }

  // `bias` may be null.
  template <class Out>
  TONIC_INLINE void apply(const T* bias, Out* out) const {
    for_each_vector(width_, [&](int64_t i, int64_t count) {
      const Floats scaled = with_gain(standardised(i, count), i, count);
      store(out + i, bias != nullptr ? scaled + load(bias + i, count) : scaled, count);
    });
  }

  // Writes d_x, plus an `addend` that may be null, and adds to d_gain.
  template <class In>
  TONIC_INLINE void differentiate(const In* d_out, const T* addend, T* d_x, float* d_gain) const {
    const auto d_standardised = [&](int64_t i, int64_t count) {
      return with_gain(load(d_out + i, count), i, count);
    };
    const float along_ones = centered_ ? mean_of(d_standardised) : 0;
    const float along_x = mean_of([&](int64_t i, int64_t count) {
      const Floats term = load(d_out + i, count) * standardised(i, count);
      store(d_gain + i, load(d_gain + i, count) + term, count);
      return with_gain(term, i, count);
    });
    for_each_vector(width_, [&](int64_t i, int64_t count) {
      // This pass works from the cache, so memory is free to bring the next row.
      prefetch(x_ + width_ + i, kLanes);
      prefetch(d_out + width_ + i, kLanes);
      const Floats gradient =
          (d_standardised(i, count) - along_ones - standardised(i, count) * along_x) * factor_;
      store(d_x + i, addend != nullptr ? gradient + load(addend + i, count) : gradient, count);
    });
  }

 private:
  template <class Term>
  TONIC_INLINE float mean_of(const Term& term) const {
    return sum_over(width_, term) / width_;
  }

  TONIC_INLINE Floats standardised(int64_t i, int64_t count) const {
    return (load(x_ + i, count) - mean_) * factor_;
  }

  TONIC_INLINE Floats with_gain(Floats value, int64_t i, int64_t count) const {
    return gain_ != nullptr ? value * (load(gain_ + i, count) + gain_offset_) : value;
  }

  const T* x_;
  int64_t width_;
  const T* gain_;
  float gain_offset_;
  bool centered_;
  float mean_ = 0;
  float factor_;
};

// `before` and `after` are as in a ResidualNorm, or null.
template <class T>
TONIC_OUT_OF_LINE void run_norm(const Add* before, const Norm& op, const Add* after, Job& job) {
  const int64_t width = op.x.cols;
  job.for_each_row(op.x.rows, width, [&](int64_t t, int) {
    T* out = row_of<T>(after != nullptr ? after->out : op.out, t);
    if (before != nullptr) add(row_of<T>(before->a, t), row_of<T>(before->b, t), width, row_of<T>(op.x, t));
    RowNorm<T>(row_of<T>(op.x, t), width, op.gain.data<T>(), op.gain_offset, op.eps, op.centered)
        .apply(op.bias.data<T>(), out);
    if (after != nullptr) add(out, row_of<T>(after->a, t), width, out);
  });
}

template <class T>
void run(const Norm& op, Job& job) {
  run_norm<T>(nullptr, op, nullptr, job);
}

template <class T>
void run(const ResidualNorm& op, Job& job) {
  run_norm<T>(op.before.out ? &op.before : nullptr, op.norm, op.after.out ? &op.after : nullptr, job);
}

template <class T>
void run(const NormGrad& op, Job& job) {
  const int64_t width = op.x.cols;
  const ColumnSums column_sums(job, op.x.rows, op.d_bias ? 2 * width : width);
  column_sums.for_each_row([&](int64_t t, float* sums, int) {
    RowNorm<T>(row_of<T>(op.x, t), width, op.gain.data<T>(), op.gain_offset, op.eps, op.centered)
        .differentiate(row_of<T>(op.d_out, t), row_of<T>(op.addend, t), row_of<T>(op.d_x, t), sums);
    if (op.d_bias) add_to(sums + width, row_of<T>(op.d_out, t), width);
  });
  column_sums.add_into(op.d_gain);
  column_sums.add_into(op.d_bias, width);
}

}  // namespace tonic::cpu::TONIC_ISA
