#pragma once

// QkvPrepare and its gradient. A row stays in float from one stage to the next.

#include "backend/cpu/simd/norms.h"
#include "backend/cpu/simd/pages.h"

namespace tonic::cpu::TONIC_ISA {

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
void store_in_cache(const QkvPrepare& op, int32_t slot, const T* keys, const T* values) {
  constexpr int64_t kColumns = kGroupColumns<T>;
  const int64_t dim = op.heads.dim;
  const int64_t place = slot % kPageTokens;
  for (int64_t head = 0; head < op.heads.kv; ++head) {
    const PageOfHead<T> page = page_of<T>(op.cache, op.heads, slot / kPageTokens, head);
    for (int64_t i = 0; i < dim; i += kColumns) {
      std::memcpy(page.keys[i / kColumns] + place * kColumns, keys + head * dim + i, kColumns * sizeof(T));
    }
    std::memcpy(page.values[place], values + head * dim, dim * sizeof(T));
  }
}

// Calls visit(norm, column, is_key) for each run of a row's columns that has a norm, and returns the column
// where those end.
template <class T, class Visit>
int64_t for_each_norm(const auto& op, int64_t t, const Visit& visit) {
  const int64_t end = op.q_gain ? op.heads.q_width() + op.heads.kv_width() : 0;
  for (int64_t column = 0; column < end;) {
    const bool is_key = column >= op.heads.q_width();
    const Tensor& gain = is_key ? op.k_gain : op.q_gain;
    visit(RowNorm<T>(row_of<T>(op.qkv, t) + column, gain.cols, gain.data<T>(), op.eps, false), column,
          is_key);
    column += gain.cols;
  }
  return end;
}

// A row of the op's input after its norms.
template <class T>
void normalise_qkv(const auto& op, int64_t t, float* out) {
  const int64_t rest = for_each_norm<T>(
      op, t, [&](RowNorm<T> norm, int64_t column, bool) { norm.apply(nullptr, out + column); });
  copy(row_of<T>(op.qkv, t) + rest, op.qkv.cols - rest, out + rest);
}

template <class T>
void run(const QkvPrepare& op, Job& job) {
  const int64_t width = op.qkv.cols;
  const int64_t q_width = op.heads.q_width();
  const int64_t kv_width = op.heads.kv_width();
  const auto rows = job.per_worker<float>(1, width);
  const auto for_cache = job.per_worker<T>(1, 2 * kv_width);

  job.for_each_row(op.qkv.rows, width, [&](int64_t t, int worker) {
    float* row = rows[worker].data;
    normalise_qkv<T>(op, t, row);
    if (op.clip != kNoLimit) {
      for (int64_t i = 0; i < width; i += kLanes) store(row + i, clamp(load(row + i), op.clip));
    }
    const float* angles = row_of<float>(op.rotary, op.positions.data<int32_t>()[t]);
    T* out = row_of<T>(op.out, t);
    T* keys = op.cache ? for_cache[worker].data : out + q_width;
    rotate(row, q_width, angles, op.heads.dim, 1, out);
    rotate(row + q_width, kv_width, angles, op.heads.dim, 1, keys);
    copy(row + q_width + kv_width, kv_width, keys + kv_width);
    if (const int32_t slot = op.cache ? op.slots.data<int32_t>()[t] : -1; slot >= 0) {
      store_in_cache(op, slot, keys, keys + kv_width);
    }
  });
}

template <class T>
void run(const QkvPrepareGrad& op, Job& job) {
  const int64_t width = op.d_out.cols;
  const int64_t rotated = op.heads.q_width() + op.heads.kv_width();
  const auto rows = job.per_worker<float>(2, width);
  const ColumnSums d_gains(job, op.d_out.rows, op.q_gain.cols + op.k_gain.cols);

  d_gains.for_each_row([&](int64_t t, float* sums, int worker) {
    const T* d_out = row_of<T>(op.d_out, t);
    const float* angles = row_of<float>(op.rotary, op.positions.data<int32_t>()[t]);
    float* gradient = rows[worker][0];
    rotate(d_out, rotated, angles, op.heads.dim, -1, gradient);
    copy(d_out + rotated, width - rotated, gradient + rotated);
    if (op.clip != kNoLimit) {
      float* unclipped = rows[worker][1];
      normalise_qkv<T>(op, t, unclipped);
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats value = load(unclipped + i);
        store(gradient + i, clamp(value, op.clip) == value ? load(gradient + i) : Floats{});
      }
    }
    T* d_qkv = row_of<T>(op.d_qkv, t);
    const int64_t rest = for_each_norm<T>(op, t, [&](RowNorm<T> norm, int64_t column, bool is_key) {
      norm.differentiate(gradient + column, nullptr, d_qkv + column, sums + (is_key ? op.q_gain.cols : 0));
    });
    copy(gradient + rest, width - rest, d_qkv + rest);
  });
  d_gains.add_into(op.d_q_gain);
  d_gains.add_into(op.d_k_gain, op.q_gain.cols);
}

}  // namespace tonic::cpu::TONIC_ISA
