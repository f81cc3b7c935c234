#pragma once

// As much of HIP's kernel language as Tonic uses, in plain C++. With this folder on the include path, the
// host's compiler builds the kernels and the HIP back end unchanged. lanes.h says how they then run.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#include <hip/hip_runtime_api.h>

#include "backend/gpu/hip/emulation/instructions.h"
#include "backend/gpu/hip/emulation/lanes.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// One block runs at a time, so its fibers share their thread's variables.
#define __shared__ thread_local

inline const dim3& threadIdx = tonic::emulation::place.thread;
inline const dim3& blockIdx = tonic::emulation::place.block;
inline const dim3& blockDim = tonic::emulation::place.threads;
inline const dim3& gridDim = tonic::emulation::place.blocks;

inline void __syncthreads() { tonic::emulation::wait_for_block(); }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

using std::exp;
using std::fma;
using std::isfinite;
using std::isnan;
using std::log;

inline int __popcll(uint64_t bits) { return std::popcount(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

// Each of the low four digits of `selectors` picks one of the eight bytes of high:low.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const auto digit = [&](int i) { return (selectors >> 4 * i & 7) << 8 * i; };
  return __builtin_amdgcn_perm(high, low, digit(0) | digit(1) | digit(2) | digit(3));
}

// Macros, because the C library has some of these names already.
#define __expf(x) expf(x)
#define __log2f(x) log2f(x)
#define __fdividef(x, y) (static_cast<float>(x) / static_cast<float>(y))
#define rsqrtf(x) (1 / sqrtf(x))

namespace tonic::emulation {
void launch(hipStream_t stream, dim3 blocks, dim3 threads, size_t shared_bytes,
            const std::function<void()>& kernel);
}

template <class... Parameters>
void hipLaunchKernelGGL(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                        hipStream_t stream, Parameters... arguments) {
  tonic::emulation::launch(stream, blocks, threads, shared_bytes, [=] { kernel(arguments...); });
}
