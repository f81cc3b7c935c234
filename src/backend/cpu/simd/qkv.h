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
  return {row, row + op.rotary.cols / 2, op.rotary.cols / 2, direction};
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

// A QkvPrepare's rotation and the scale of its queries, or their gradient, in place.
TONIC_INLINE void apply_position(const auto& op, int64_t t, float direction, float* row) {
  const Angles angles = angles_of(op, t, direction);
  for (int64_t head = 0; head < op.heads.query + op.heads.kv; ++head)
    rotate(row + head * op.heads.dim, op.rotary.cols, angles, row + head * op.heads.dim);
  if (!op.query_scales) return;
  const float scale = *row_of<float>(op.query_scales, op.positions.template data<int32_t>()[t]);
  for_each_vector(op.heads.q_width(),
                  [=](int64_t i, int64_t count) { store(row + i, load(row + i, count) * scale, count); });
}

// As rotate(), pairing neighbours.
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

// Calls visit(norm, column, the width of the gains before its own) for each run of a row's columns that has a
// norm. Returns where those end.
template <class T, class Visit>
int64_t for_each_norm(const auto& op, int64_t t, const Visit& visit) {
  int64_t column = 0;
  int64_t gains_before = 0;
  const auto add_part = [&](int64_t width, const T* gain, int64_t span) {
    for (const int64_t end = column + width; column < end; column += span)
      visit(RowNorm<T>(row_of<T>(op.qkv, t) + column, span, gain, op.gain_offset, op.eps), column,
            gains_before);
    gains_before += span;
  };
  if (op.q_gain) add_part(op.heads.q_width(), op.q_gain.template data<T>(), op.q_gain.cols);
  if (op.k_gain) add_part(op.heads.kv_width(), op.k_gain.template data<T>(), op.k_gain.cols);
  if (op.normalises_values) add_part(op.heads.kv_width(), nullptr, op.heads.dim);
  return column;
}

// A row of the op's input after its norms.
template <class T>
void normalise_qkv(const auto& op, int64_t t, float* out) {
  const int64_t rest = for_each_norm<T>(
      op, t, [&](RowNorm<T> norm, int64_t column, int64_t) { norm.apply(nullptr, out + column); });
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
    apply_position(op, t, 1, row);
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
  const auto rows = job.per_worker<float>(2, width);
  const ColumnSums d_gains(job, op.d_out.rows,
                           op.q_gain.cols + op.k_gain.cols + (op.normalises_values ? op.heads.dim : 0));

  d_gains.for_each_row([&](int64_t t, float* sums, int worker) {
    float* gradient = rows[worker][0];
    copy(row_of<T>(op.d_out, t), width, gradient);
    apply_position(op, t, -1, gradient);
    if (op.clip != kNoLimit) {
      float* unclipped = rows[worker][1];
      normalise_qkv<T>(op, t, unclipped);
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats value = load(unclipped + i);
        store(gradient + i, clamp(value, op.clip) == value ? load(gradient + i) : Floats{});
      }
    }
    T* d_qkv = row_of<T>(op.d_qkv, t);
    const int64_t rest = for_each_norm<T>(op, t, [&](RowNorm<T> norm, int64_t column, int64_t gains_before) {
      norm.differentiate(gradient + column, nullptr, d_qkv + column, sums + gains_before);
    });
    copy(gradient + rest, width - rest, d_qkv + rest);
  });
  d_gains.add_into(op.d_q_gain);
  d_gains.add_into(op.d_k_gain, op.q_gain.cols);
}

}  // namespace tonic::cpu::TONIC_ISA
