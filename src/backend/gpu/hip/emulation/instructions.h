#pragma once

// The gfx942 instructions that the kernels name, under the compiler's names for them. The matrix
// instructions' register layouts are those that AMD's Matrix Instruction Calculator gives for CDNA3.

#include <cstdint>

using EmulatedFloats = float __attribute__((vector_size(16)));
using EmulatedBf16s = int16_t __attribute__((vector_size(8)));
using EmulatedF16s = _Float16 __attribute__((vector_size(8)));

// The last three operands ask for broadcasts between lanes, which no kernel does.
EmulatedFloats __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(EmulatedBf16s a, EmulatedBf16s b, EmulatedFloats c,
                                                         int, int, int);
EmulatedFloats __builtin_amdgcn_mfma_f32_16x16x16f16(EmulatedF16s a, EmulatedF16s b, EmulatedFloats c, int,
                                                     int, int);
EmulatedFloats __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(int64_t a, int64_t b, EmulatedFloats c, int, int,
                                                          int);

int __builtin_amdgcn_ds_bpermute(int address, int word);
int __builtin_amdgcn_readfirstlane(int word);
uint64_t __builtin_amdgcn_ballot_w64(bool vote);
void __builtin_amdgcn_wave_barrier();

int __builtin_amdgcn_cvt_pk_fp8_f32(float low, float high, int old, bool into_high_half);
float __builtin_amdgcn_cvt_f32_fp8(int word, int byte);

// Subnormal results become zero.
inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float __builtin_amdgcn_rcpf(float x) { return __builtin_fabsf(x) > 0x1p126F ? 0 * (1 / x) : 1 / x; }

// Each byte of `selectors` picks one of the eight bytes of high:low.
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  const auto pick = [&](int i) {
    return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> 8 * (selectors >> 8 * i & 7) & 0xff)
           << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// These concern only timing.
inline void __builtin_amdgcn_s_waitcnt(int /*counters*/) {}
inline void __builtin_amdgcn_fence(int /*order*/, const char* /*scope*/) {}
inline void __builtin_amdgcn_sched_barrier(int /*allowed*/) {}
