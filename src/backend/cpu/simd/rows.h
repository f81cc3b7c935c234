#pragma once

// The forward ops that take one row at a time. A row is never split between threads.

#include <cmath>

#include "backend/cpu/simd/pages.h"
#include "backend/cpu/simd/vectors.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

template <class T>
void add(const T* a, const T* b, int64_t width, T* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store(out + i, load(a + i, width - i) + load(b + i, width - i), width - i);
  }
}

template <class T>
float inverse_rms(const T* x, int64_t width, float eps) {
  return 1 / sqrtf(dot(x, x, width) / width + eps);
}

// out = x / rms(x) * gain
template <class T, class Out>
void normalise(const T* x, const T* gain, int64_t width, float eps, Out* out) {
  const float factor = inverse_rms(x, width, eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    store(out + i, load(x + i, width - i) * factor * load(gain + i, width - i), width - i);
  }
}

// Rotates the heads in `width` columns by one row of the rotary table, or with a direction of -1 back again.
template <class In, class Out>
void rotate(const In* x, int64_t width, const float* angles, int64_t dim, float direction, Out* out) {
  const int64_t half = dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t count = half - i;
    const Floats cos = load(angles + i, count);
    const Floats sin = load(angles + half + i, count) * direction;
    for (int64_t at = i; at < width; at += dim) {
      const Floats low = load(x + at, count);
      const Floats high = load(x + at + half, count);
      store(out + at, mul_add(low, cos, -(high * sin)), count);
      store(out + at + half, mul_add(high, cos, low * sin), count);
    }
  }
}

template <class T>
void run(const Add& op, Job& job) {
  job.for_each_run(op.a.count(), [&](int64_t first, int64_t count) {
    add(op.a.data<T>() + first, op.b.data<T>() + first, count, op.out.data<T>() + first);
  });
}

template <class T>
void run(const Norm& op, Job& job) {
  const int64_t width = op.x.cols;
  job.for_each_row(op.x.rows, width, [&](int64_t t, int) {
    T* out = row_of<T>(op.out, t);
    if (op.add_before) add(row_of<T>(op.x, t), row_of<T>(op.add_before, t), width, row_of<T>(op.sum, t));
    normalise(row_of<T>(op.add_before ? op.sum : op.x, t), op.gain.data<T>(), width, op.eps, out);
    if (op.add_after) add(out, row_of<T>(op.add_after, t), width, out);
  });
}

template <class T>
void store_in_cache(const QkvPrepare& op, int32_t slot, const T* keys, const T* values) {
  const int64_t dim = op.heads.dim;
  const int64_t place = slot % kPageTokens;
  for (int64_t head = 0; head < op.heads.kv; ++head) {
    const PageOfHead<T> page = page_of<T>(op.cache, op.heads, slot / kPageTokens, head);
    for (int64_t i = 0; i < dim; ++i) page.keys[i][place] = keys[head * dim + i];
    std::memcpy(page.values[place], values + head * dim, dim * sizeof(T));
  }
}

template <class T>
void run(const QkvPrepare& op, Job& job) {
  const int64_t q_width = op.heads.q_width();
  const int64_t kv_width = op.heads.kv_width();
  const auto normalised = job.per_worker<float>(1, op.q_gain ? q_width : 0);
  const auto cached_keys = job.per_worker<T>(1, op.cache ? kv_width : 0);

  job.for_each_row(op.qkv.rows, op.qkv.cols, [&](int64_t t, int worker) {
    const float* angles = row_of<float>(op.rotary, op.positions.data<int32_t>()[t]);
    const auto prepare = [&](const T* x, int64_t width, const Tensor& gain, T* out) {
      if (!gain) return rotate(x, width, angles, op.heads.dim, 1, out);
      normalise(x, gain.data<T>(), width, op.eps, normalised[worker].data);
      rotate(normalised[worker].data, width, angles, op.heads.dim, 1, out);
    };
    const T* qkv = row_of<T>(op.qkv, t);
    const T* values = qkv + q_width + kv_width;
    T* out = row_of<T>(op.out, t);
    T* keys = op.cache ? cached_keys[worker].data : out + q_width;
    prepare(qkv, q_width, op.q_gain, out);
    prepare(qkv + q_width, kv_width, op.k_gain, keys);

    if (!op.cache) {
      std::memcpy(keys + kv_width, values, kv_width * sizeof(T));
    } else if (const int32_t slot = op.slots.data<int32_t>()[t]; slot >= 0) {
      store_in_cache(op, slot, keys, values);
    }
  });
}

template <class T>
void run(const Glu& op, Job& job) {
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int) {
    const int64_t width = op.out.cols;
    const T* gate_up = row_of<T>(op.gate_up, t);
    T* out = row_of<T>(op.out, t);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats gate = load(gate_up + i, width - i);
      store(out + i, gate * sigmoid(gate) * load(gate_up + width + i, width - i), width - i);
    }
  });
}

template <class T>
void run(const CrossEntropy& op, Job& job) {
  job.for_each_row(op.logits.rows, op.logits.cols, [&](int64_t t, int) {
    const int64_t width = op.logits.cols;
    T* logits = row_of<T>(op.logits, t);
    Floats peaks = splat(-kInfinity);
    for (int64_t i = 0; i < width; i += kLanes) {
      peaks = max(first_lanes(load(logits + i, width - i), width - i, -kInfinity), peaks);
    }
    const float peak = max_of(peaks);
    const auto weights = [&](int64_t i, int64_t count) {
      return first_lanes(exp(load(logits + i, count) - peak), count);
    };
    const float sum = sum_over(width, weights);
    const float log_sum = peak + logf(sum);

    const int32_t target = op.targets.data<int32_t>()[t];
    op.logprobs.data<float>()[t] = target < 0 ? 0 : static_cast<float>(logits[target]) - log_sum;
    if (op.log_sums) op.log_sums.data<float>()[t] = log_sum;
    if (!op.gradient_scale) return;
    if (target < 0) {
      std::memset(logits, 0, width * sizeof(T));
      return;
    }
    const float scale = *op.gradient_scale.data<float>();
    const float at_target = (weights(target, 1)[0] / sum - 1) * scale;
    const float factor = scale / sum;
    for (int64_t i = 0; i < width; i += kLanes) store(logits + i, weights(i, width - i) * factor, width - i);
    logits[target] = T(at_target);
  });
}

}  // namespace tonic::cpu::TONIC_ISA
