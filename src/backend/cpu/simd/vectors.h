#pragma once

// The vocabulary of the kernels. A loop over a row reads
//
//   for (int64_t i = 0; i < width; i += kLanes) store(out + i, f(load(x + i, width - i)), width - i);
//
// where the count says how many elements are left. A short last vector is padded with zeros and goes through
// the same arithmetic as the others. Where a loop is all that a kernel does, for_each_vector spares it the
// test of the count.

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "backend/cpu/job.h"
#include "backend/cpu/simd/instructions.h"
#include "ops/tensor.h"

namespace tonic::cpu::TONIC_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
TONIC_INLINE View<T> view_of(const Tensor& tensor) {
  return {tensor.data<T>(), tensor.cols};
}

// Null for an absent tensor.
template <class T>
TONIC_INLINE T* row_of(const Tensor& tensor, int64_t row) {
  return view_of<T>(tensor)[row];
}

TONIC_INLINE Floats splat(float value) { return value - Floats{}; }

// Below any score, yet finite: the largest of none at all.
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// x within +-limit. A NaN stays.
TONIC_INLINE Floats clamp(Floats x, float limit) { return min(splat(limit), max(splat(-limit), x)); }

// 0, 1, 2, ...
TONIC_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// The first `count` lanes of x, and `filler` in the rest.
TONIC_INLINE Floats first_lanes(Floats x, int64_t count, float filler = 0) {
  if (count >= kLanes) [[likely]]
    return x;
  return lane_numbers() < static_cast<int32_t>(count) ? x : splat(filler);
}

// Lanes `begin` up to `end` of x, and `filler` in the rest.
TONIC_INLINE Floats lanes_between(Floats x, int64_t begin, int64_t end, float filler = 0) {
  if (begin > 0) [[unlikely]]
    x = lane_numbers() >= static_cast<int32_t>(begin) ? x : splat(filler);
  return first_lanes(x, end, filler);
}

// A Value's worth of elements, or the `count` that are left and then zeros.
template <class Value, class T>
TONIC_INLINE Value read_some(const T* source, int64_t count) {
  if (count >= static_cast<int64_t>(sizeof(Value) / sizeof(T))) [[likely]]
    return read<Value>(source);
  Value value{};
  std::memcpy(&value, source, count * sizeof(T));
  return value;
}

template <class Value, class T>
TONIC_INLINE void write_some(T* target, Value value, int64_t count) {
  if (count >= static_cast<int64_t>(sizeof(Value) / sizeof(T))) [[likely]]
    return write(target, value);
  const Value copy = value;  // So that `value` needs no address on the likely path.
  std::memcpy(static_cast<void*>(target), &copy, count * sizeof(T));
}

TONIC_INLINE Floats load(const float* source, int64_t count = kLanes) {
  return read_some<Floats>(source, count);
}

TONIC_INLINE Floats load(const Bf16* source, int64_t count = kLanes) {
  return Floats(zero_extend(read_some<HalfWords>(source, count)) << 16);
}

TONIC_INLINE Floats load(const F16* source, int64_t count = kLanes) {
  return widen_f16(read_some<HalfWords>(source, count));
}

template <class Byte>
TONIC_INLINE Words load_some_bytes(const Byte* source, int64_t count) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const auto bytes = read_some<Bytes>(source, count);
  return load_bytes(reinterpret_cast<const uint8_t*>(&bytes));
}

// The two codes for NaN come out as +-480.
TONIC_INLINE Floats load(const Fp8* source, int64_t count = kLanes) {
  const Words codes = load_some_bytes(source, count);
  const auto low = Ints(codes & 0x7f);
  const Floats magnitude =
      low < 8 ? __builtin_convertvector(low, Floats) * 0x1p-9F : Floats((low + ((127 - 7) << 3)) << 20);
  return Floats(Words(magnitude) | (codes & 0x80) << 24);
}

TONIC_INLINE void store(float* target, Floats x, int64_t count = kLanes) { write_some(target, x, count); }

TONIC_INLINE void store(Bf16* target, Floats x, int64_t count = kLanes) {
  write_some(target, narrow_bf16(x), count);
}

TONIC_INLINE void store(F16* target, Floats x, int64_t count = kLanes) {
  write_some(target, narrow_f16(x), count);
}

template <class T>
TONIC_INLINE void prefetch(const T* source, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(source + i);
}

// Calls visit(i, count) for each vector of a row.
template <class Visit>
TONIC_LOOP void for_each_vector(int64_t width, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) visit(i, kLanes);
  if (i < width) visit(i, width - i);
}

// target[i] = source[i], converted.
template <class From, class To>
TONIC_INLINE void copy(const From* source, int64_t width, To* target) {
  for (int64_t i = 0; i < width; i += kLanes) store(target + i, load(source + i, width - i), width - i);
}

// out[i] = a[i] + b[i]
template <class T>
TONIC_INLINE void add(const T* a, const T* b, int64_t width, T* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store(out + i, load(a + i, width - i) + load(b + i, width - i), width - i);
  }
}

// target[i] += source[i]
template <class T>
TONIC_INLINE void add_to(float* target, const T* source, int64_t width) {
  for_each_vector(width, [=](int64_t i, int64_t count) {
    store(target + i, load(target + i, count) + load(source + i, count), count);
  });
}

// Lane i of the result is lane pick(i) of a followed by b.
template <auto pick, class Vector>
TONIC_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, pick(Lane)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// Combines the lanes in a fixed tree.
template <int Distance = kLanes / 2, class Vector, class Combine>
TONIC_INLINE auto fold(Vector x, const Combine& combine) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return fold<Distance / 2>(combine(x, shuffle<[](int lane) { return lane ^ Distance; }>(x, x)), combine);
  }
}

TONIC_INLINE float sum_of(Floats x) {
  return fold(x, [](Floats a, Floats b) { return a + b; });
}

TONIC_INLINE float max_of(Floats x) {
  return fold(x, [](Floats a, Floats b) { return max(a, b); });
}

// Combines term(i, count) over elements `first` up to `end` of a row, in two chains that run side by side.
template <class Term, class Combine>
TONIC_LOOP Floats reduce(int64_t first, int64_t end, Floats identity, const Term& term,
                         const Combine& combine) {
  Floats even = identity;
  Floats odd = identity;
  for (; first + 2 * kLanes <= end; first += 2 * kLanes) {
    even = combine(term(first, kLanes), even);
    odd = combine(term(first + kLanes, kLanes), odd);
  }
  for (; first < end; first += kLanes) even = combine(term(first, end - first), even);
  return combine(even, odd);
}

// The sum of term(i, count) over a row, whose lanes past `count` are zero. It adds in two levels, so that a
// long row does not lose its small terms.
template <class Term>
TONIC_INLINE float sum_over(int64_t width, const Term& term) {
  constexpr int64_t kRun = 64 * kLanes;
  Floats total{};
  for (int64_t first = 0; first < width; first += kRun) {
    total += reduce(first, std::min(width, first + kRun), Floats{}, term,
                    [](Floats a, Floats b) { return a + b; });
  }
  return sum_of(total);
}

template <class T>
TONIC_INLINE float dot(const T* a, const T* b, int64_t width) {
  return sum_over(width, [&](int64_t i, int64_t count) { return load(a + i, count) * load(b + i, count); });
}

// Transposes kLanes vectors, by exchanging ever smaller blocks across the diagonal.
template <int Size = kLanes / 2>
TONIC_INLINE void transpose(Words (&rows)[kLanes]) {
  constexpr auto kLeft = [](int lane) { return (lane & Size) != 0 ? kLanes + lane - Size : lane; };
  constexpr auto kRight = [](int lane) { return (lane & Size) != 0 ? kLanes + lane : lane + Size; };
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Size) != 0) continue;
    const Words upper = rows[row];
    const Words lower = rows[row + Size];
    rows[row] = shuffle<kLeft>(upper, lower);
    rows[row + Size] = shuffle<kRight>(upper, lower);
  }
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

// e^x to about two ulps. It is exactly 1 at 0, is 0 below -87, stops growing at 87, and keeps a NaN.
TONIC_INLINE Floats exp(Floats x) {
  constexpr float kLimit = 87;
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough that its product with n is exact.
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  constexpr float kShifter = 0x1.8p23F + 127;  // Adding it leaves round(y) + 127 in the lowest bits of y.

  // x = n ln 2 + r, with |r| <= ln 2 / 2.
  const Floats capped = min(splat(kLimit), x);
  const Floats shifted = mul_add(capped, splat(kLog2E), splat(kShifter));
  const Floats n = shifted - kShifter;
  const Floats r = mul_add(n, splat(-kLn2Low), mul_add(n, splat(-kLn2High), capped));

  Floats series = splat(1.0F / 720);
#pragma GCC unroll 6
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = mul_add(series, r, splat(coefficient));
  }
  return x < -kLimit ? Floats{} : series * Floats(Words(shifted) << 23);
}

TONIC_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

// From the side on which the sigmoid is small, and so exact.
TONIC_INLINE Floats sigmoid_slope(Floats x) {
  const Floats small = sigmoid(min(x, -x));
  return small * (1.0F - small);
}

}  // namespace tonic::cpu::TONIC_ISA
