#pragma once

// Rope, and QkvPrepare with its gradient. A row stays in float from one stage to the next.

#include "backend/cpu/simd/norms.h"
#include "backend/cpu/simd/pages.h"

namespace tonic::cpu::TONIC_ISA {

// The angles of one position, and a direction of -1 to turn back by them.
struct Angles {
  const float* cos;
  const float* sin;
  int64_t count;
  float direction;
};

TONIC_INLINE Angles angles_of(const auto& op, int64_t t, float direction) {
  const float* row = row_of<float>(op.rotary, op.positions.template data<int32_t>()[t]);
  return {row, row + op.heads.dim / 2, op.heads.dim / 2, direction};
}

// Rotates the heads in `width` columns, pairing each element of a head's first half with one of its second.
template <class In, class Out>
void rotate(const In* x, int64_t width, Angles angles, Out* out) {
  const int64_t half = angles.count;
  for (int64_t at = 0; at < width; at += 2 * half) {
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t count = half - i;
      const Floats cos = load(angles.cos + i, count);
      const Floats sin = load(angles.sin + i, count) * angles.direction;
      const Floats low = load(x + at + i, count);
      const Floats high = load(x + at + i + half, count);
      store(out + at + i, mul_add(low, cos, -(high * sin)), count);
      store(out + at + i + half, mul_add(high, cos, low * sin), count);
    }
  }
}

// The same, pairing neighbours.
template <class T>
void rotate_interleaved(const T* x, int64_t width, Angles angles, T* out) {
  constexpr auto kTwice = [](int lane) { return lane / 2; };
  const int64_t dim = 2 * angles.count;
  const Floats signs = (lane_numbers() & 1) != 0 ? splat(angles.direction) : splat(-angles.direction);
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Floats cos = shuffle<kTwice>(load(angles.cos + i / 2, (dim - i) / 2), Floats{});
    const Floats sin = shuffle<kTwice>(load(angles.sin + i / 2, (dim - i) / 2), Floats{}) * signs;
    for (int64_t at = i; at < width; at += dim) {
      const Floats own = load(x + at, dim - i);
      const Floats partner = shuffle<[](int lane) { return lane ^ 1; }>(own, own);
      store(out + at, mul_add(own, cos, partner * sin), dim - i);
    }
  }
}

template <class T>
void run(const Rope& op, Job& job) {
  job.for_each_row(op.out.rows, op.out.cols, [&](int64_t t, int) {
    const int64_t position = op.positions ? op.positions.data<int32_t>()[t] : t % op.cos.rows;
    const Angles angles{row_of<float>(op.cos, position), row_of<float>(op.sin, position), op.cos.cols,
                        op.inverse ? -1.0F : 1.0F};
    const auto turn = op.interleaved ? rotate_interleaved<T> : rotate<T, T>;
    if (!op.x_layout) return turn(row_of<T>(op.x, t), op.out.cols, angles, row_of<T>(op.out, t));
    const int64_t dim = 2 * op.cos.cols;
    for (int64_t head = 0; head < op.out.cols / dim; ++head)
      turn(op.x.data<T>() + op.x_layout.offset(t, head), dim, angles, row_of<T>(op.out, t) + head * dim);
  });
}

// C is the cache's element.
template <class C>
void store_in_cache(const QkvPrepare& op, int32_t slot, const float* keys_and_values, C* rounded) {
  constexpr int64_t kColumns = kGroupColumns<C>;
  const int64_t dim = op.heads.dim;
  const int64_t kv_width = op.heads.kv_width();
  if constexpr (std::is_same_v<C, Fp8>) {
    convert(keys_and_values, DType::f32, rounded, DType::fp8, 2 * kv_width);
  } else {
    copy(keys_and_values, 2 * kv_width, rounded);
  }
  const int64_t place = slot % kPageTokens;
  for (int64_t head = 0; head < op.heads.kv; ++head) {
    const PageOfHead<C> page = page_of<C>(op.cache, op.heads, slot / kPageTokens, head);
    for (int64_t i = 0; i < dim; i += kColumns) {
      std::memcpy(page.keys[i / kColumns] + place * kColumns, rounded + head * dim + i, kColumns * sizeof(C));
    }
    std::memcpy(page.values[place], rounded + kv_width + head * dim, dim * sizeof(C));
  }
}

// Calls visit(norm, column, is_key) for each run of a row's columns that has a norm. Returns where those end.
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
    rotate(row, q_width + kv_width, angles_of(op, t, 1), row);
    copy(row, op.out.cols, row_of<T>(op.out, t));
    const int32_t slot = op.cache ? op.slots.data<int32_t>()[t] : -1;
    if (slot < 0) return;
    T* rounded = for_cache[worker].data;
    op.cache.dtype == DType::fp8 ? store_in_cache(op, slot, row + q_width, reinterpret_cast<Fp8*>(rounded))
                                 : store_in_cache(op, slot, row + q_width, rounded);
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
    float* gradient = rows[worker][0];
    rotate(d_out, rotated, angles_of(op, t, -1), gradient);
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
