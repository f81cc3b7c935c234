#pragma once

// A few consecutive elements of a row, widened to float in one thread's registers.

#include <bit>
#include <numbers>
#include <type_traits>

#include "backend/gpu/platform.cuh"
#include "core/floats.h"

namespace tonic::gpu {

template <int N>
struct Floats {
  float values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// {element(0), ..., element(N - 1)}
template <int N, class Element>
__device__ __forceinline__ Floats<N> each(Element element) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = element(i);
  return result;
}

template <int N>
__device__ __forceinline__ Floats<N> operator+(const Floats<N>& a, const Floats<N>& b) {
  return each<N>([&](int i) { return a[i] + b[i]; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator-(const Floats<N>& a, const Floats<N>& b) {
  return each<N>([&](int i) { return a[i] - b[i]; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(const Floats<N>& a, const Floats<N>& b) {
  return each<N>([&](int i) { return a[i] * b[i]; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(const Floats<N>& a, float b) {
  return each<N>([&](int i) { return a[i] * b; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator+(const Floats<N>& a, float b) {
  return each<N>([&](int i) { return a[i] + b; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator-(const Floats<N>& a, float b) {
  return each<N>([&](int i) { return a[i] - b; });
}

template <int N>
__device__ __forceinline__ Floats<N> clamped(const Floats<N>& x, float limit) {
  return each<N>([&](int i) { return fabsf(x[i]) > limit ? copysignf(limit, x[i]) : x[i]; });
}

// The gradient of clamped(x, limit).
template <int N>
__device__ __forceinline__ Floats<N> through_clamp(const Floats<N>& gradient, const Floats<N>& x,
                                                   float limit) {
  return each<N>([&](int i) { return fabsf(x[i]) > limit ? 0 : gradient[i]; });
}

template <int N>
__device__ __forceinline__ float sum_of(const Floats<N>& x) {
  float sum = 0;
  for (const float value : x.values) sum += value;
  return sum;
}

// sum + a . b, in order.
template <int N>
__device__ __forceinline__ float add_dot(float sum, const Floats<N>& a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// Two floats, rounded to a 16-bit T in the halves of one word.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  return std::is_same_v<T, F16> ? pack_f16(low, high) : pack_bf16(low, high);
}

// The low (0) or high (1) half of such a word.
template <class T>
__device__ __forceinline__ float half_of_pair(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, F16>) {
    return static_cast<float>(std::bit_cast<F16>(static_cast<uint16_t>(word >> 16 * half)));
  } else {
    return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
  }
}

// N elements as they lie in memory. The alignment lets the compiler move them 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Stored {
  static constexpr bool kPairs = sizeof(T) == 2 && N % 2 == 0;
  std::conditional_t<kPairs, uint32_t[(N + 1) / 2], T[N]> items;

  Stored() = default;

  __device__ explicit Stored(const Floats<N>& x) {
#pragma unroll
    for (int i = 0; i < N; i += kPairs ? 2 : 1) {
      if constexpr (kPairs) {
        items[i / 2] = pack_pair<T>(x[i], x[i + 1]);
      } else {
        items[i] = static_cast<T>(x[i]);
      }
    }
  }

  __device__ Floats<N> widened() const {
    if constexpr (kPairs) {
      return each<N>([&](int i) { return half_of_pair<T>(items[i / 2], i % 2); });
    } else {
      return each<N>([&](int i) { return static_cast<float>(items[i]); });
    }
  }
};

template <int N, class T>
__device__ __forceinline__ Floats<N> load(const T* source) {
  const Stored<T, N> stored = *reinterpret_cast<const Stored<T, N>*>(source);
  return stored.widened();
}

template <class T, int N>
__device__ __forceinline__ void store(T* target, const Floats<N>& x) {
  *reinterpret_cast<Stored<T, N>*>(target) = Stored<T, N>(x);
}

// What storing as T and loading again would give.
template <class T, int N>
__device__ __forceinline__ Floats<N> rounded(const Floats<N>& x) {
  return Stored<T, N>(x).widened();
}

// e^x. The hardware's approximation is off by a few of a float's last bits, which only a float T would keep.
template <class T>
__device__ __forceinline__ float exp_for(float x) {
  return std::is_same_v<T, float> ? expf(x) : fast_exp2(x * std::numbers::log2e_v<float>);
}

// For the plain kernels' long sums, whose errors should stay below the rounding of a T.
template <class T>
using Wider = std::conditional_t<std::is_same_v<T, float>, double, float>;

// Shares a row among a block's threads: calls visit(column) for each of this thread's runs of N columns.
template <int N, class Visit>
__device__ __forceinline__ void for_my_columns(int width, Visit visit) {
  for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) visit(column);
}

}  // namespace tonic::gpu
