#pragma once

// All that differs between instruction sets. The rest of this folder is written once, over these functions
// and the compiler's vector extensions, and compiled into a namespace for each set, named by TONIC_ISA.

#include <cstdint>

#ifdef __AVX2__
// GCC 12 warns of the deliberately undefined operands inside its own intrinsics (GCC bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/floats.h"
#include "core/mxfp4.h"

#define TONIC_INLINE inline __attribute__((always_inline))

// For a loop over a lambda, which is inlined into it however often it is called.
#define TONIC_LOOP inline __attribute__((always_inline, flatten))

// For a long loop with many callers, which would only take time to compile again and again.
#define TONIC_OUT_OF_LINE __attribute__((noinline))

namespace tonic::cpu::TONIC_ISA {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

// A vector or a word at any address. Through memcpy, GCC would keep an integer twin of each vector of floats.
template <class Value>
struct __attribute__((packed, may_alias)) Unaligned {
  Value value;
};

template <class Value>
TONIC_INLINE Value read(const void* source) {
  return static_cast<const Unaligned<Value>*>(source)->value;
}

template <class Value>
TONIC_INLINE void write(void* target, Value value) {
  static_cast<Unaligned<Value>*>(target)->value = value;
}

// FP8 weights are widened to this share of their value, because that is what moving their bits into an IEEE
// half gives, subnormals included. They are finite: the two codes for NaN come out as +-480.
constexpr float kFp8Share = 0x1p-8F;

// Each set defines:
//   mul_add(a, b, c)                  a * b + c, fused if the set can
//   max(a, b), min(a, b)              b if either is NaN
//   sqrt(x)
//   zero_extend(halves), truncate(words)
//   widen_f16(halves), narrow_f16(x)
//   load_bytes(source)                kLanes bytes, each zero-extended
//   widen_fp8(pairs, member, vector)  of sixteen pairs, one member each of the vector-th kLanes
//   widen_fp4(pairs, member, vector)  the same, before scaling

#if defined(__AVX2__)

// One member of each of sixteen FP8 pairs, as IEEE halves: s eeee mmm becomes s 0eeee mmm0000000.
TONIC_INLINE __m256i fp8_as_halves(const Fp8* pairs, int member) {
  const auto both = read<__m256i>(pairs);
  const __m256i on_top = member == 0 ? _mm256_slli_epi16(both, 8) : both;
  return _mm256_srai_epi16(on_top, 1) & _mm256_set1_epi16(static_cast<int16_t>(0xbf80));
}

#endif

#if defined(__AVX512BW__)

TONIC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TONIC_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TONIC_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TONIC_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
TONIC_INLINE Words zero_extend(HalfWords halves) { return Words(_mm512_cvtepu16_epi32(__m256i(halves))); }
TONIC_INLINE HalfWords truncate(Words words) { return HalfWords(_mm512_cvtepi32_epi16(__m512i(words))); }
TONIC_INLINE Floats widen_f16(HalfWords halves) { return _mm512_cvtph_ps(__m256i(halves)); }
TONIC_INLINE HalfWords narrow_f16(Floats x) {
  return HalfWords(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TONIC_INLINE Words load_bytes(const uint8_t* source) {
  return Words(_mm512_cvtepu8_epi32(read<__m128i>(source)));
}

TONIC_INLINE Floats widen_fp4(const uint8_t* pairs, int member, int /*vector*/) {
  constexpr Floats kValues = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_permutexvar_ps(__m512i(load_bytes(pairs) >> (4 * member)), kValues);
}

TONIC_INLINE Floats widen_fp8(const Fp8* pairs, int member, int /*vector*/) {
  return _mm512_cvtph_ps(fp8_as_halves(pairs, member));
}

#elif defined(__AVX2__)

TONIC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TONIC_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TONIC_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TONIC_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
TONIC_INLINE Words zero_extend(HalfWords halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }
TONIC_INLINE Floats widen_f16(HalfWords halves) { return _mm256_cvtph_ps(__m128i(halves)); }
TONIC_INLINE HalfWords narrow_f16(Floats x) {
  return HalfWords(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TONIC_INLINE HalfWords truncate(Words words) {
  const auto all = __m256i(words & 0xffff);
  return HalfWords(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

TONIC_INLINE Words load_bytes(const uint8_t* source) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(source))));
}

// Looks up the two bytes of each code's bf16. Byte shuffles stay within a half of the vector, and are much
// quicker than those that cross.
TONIC_INLINE Floats widen_fp4(const uint8_t* pairs, int member, int vector) {
  const auto table = [](uint64_t positive, uint64_t negative) {
    return _mm256_setr_epi64x(positive, negative, positive, negative);
  };
  const __m256i low_bytes = table(0xc0804000c0800000, 0xc0804000c0800000);
  const __m256i high_bytes = table(0x404040403f3f3f00, 0xc0c0c0c0bfbfbf80);

  // Each half takes its lanes' pairs twice, once for each member, with those of the two vectors alternating.
  constexpr int64_t kLower = 0x0b030a0209010800;
  constexpr int64_t kUpper = 0x0f070e060d050c04;
  const __m256i spread = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(pairs)),
                                             _mm256_setr_epi64x(kLower, kLower, kUpper, kUpper));
  const __m256i codes = _mm256_srlv_epi64(spread, _mm256_setr_epi64x(0, 4, 0, 4)) & _mm256_set1_epi8(0x0f);

  const __m256i low = _mm256_shuffle_epi8(low_bytes, codes);
  const __m256i high = _mm256_shuffle_epi8(high_bytes, codes);
  const auto both = Words(member == 0 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high));
  return Floats(vector == 0 ? both << 16 : both & 0xffff0000U);
}

TONIC_INLINE Floats widen_fp8(const Fp8* pairs, int member, int vector) {
  const __m256i halves = fp8_as_halves(pairs, member);
  return _mm256_cvtph_ps(vector == 0 ? _mm256_castsi256_si128(halves) : _mm256_extracti128_si256(halves, 1));
}

#else

TONIC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
TONIC_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
TONIC_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
TONIC_INLINE Words zero_extend(HalfWords halves) { return __builtin_convertvector(halves, Words); }
TONIC_INLINE HalfWords truncate(Words words) { return __builtin_convertvector(words, HalfWords); }

TONIC_INLINE Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

TONIC_OUT_OF_LINE inline Floats widen_f16(HalfWords halves) {
  Floats x{};
  for (int lane = 0; lane < kLanes; ++lane)
    x[lane] = static_cast<float>(std::bit_cast<F16>(uint16_t{halves[lane]}));
  return x;
}

TONIC_OUT_OF_LINE inline HalfWords narrow_f16(Floats x) {
  return HalfWords{F16(x[0]).bits, F16(x[1]).bits, F16(x[2]).bits, F16(x[3]).bits};
}

TONIC_INLINE Words load_bytes(const uint8_t* source) {
  return Words{source[0], source[1], source[2], source[3]};
}

// The magnitudes from 1 up are floats with two bits of exponent and one of mantissa.
TONIC_INLINE Floats widen_fp4(const uint8_t* pairs, int member, int vector) {
  constexpr uint32_t kHalf = 0x3f000000;
  const Words codes = load_bytes(pairs + kLanes * vector) >> (4 * member);
  const Words low = codes & 7;
  const Words magnitude = low > 1 ? kHalf + (low << 22) : -low & kHalf;
  return Floats(magnitude | (codes & 8) << 28);
}

TONIC_INLINE Floats widen_fp8(const Fp8* pairs, int member, int vector) {
  const Words on_top = zero_extend(read<HalfWords>(pairs + 2 * kLanes * vector)) << (member == 0 ? 24 : 16);
  // As a float, s 0000eeee mmm0... is 2^-120 of the value.
  return Floats(Words(Ints(on_top) >> 4) & 0x87f00000U) * (0x1p120F * kFp8Share);
}

#endif

// Where there are products of bf16 pairs, a factor of a product with bf16 activations stays bf16.
#if defined(__AVX512BF16__)

constexpr bool kHasPairProducts = true;

// sums + a.second * b.second + a.first * b.first, where each word is a pair of bf16.
TONIC_INLINE Floats pair_mul_add(Words a, Words b, Floats sums) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}

// As Bf16(x), except that a subnormal becomes zero, which is how pair products would read it.
TONIC_INLINE HalfWords narrow_bf16(Floats x) { return HalfWords(_mm512_cvtneps_pbh(x)); }

// 2 * kLanes FP8 values, as bf16 in the same order.
TONIC_INLINE Words fp8_as_bf16(const Fp8* values) {
  using Shorts = uint16_t __attribute__((vector_size(64)));
  // m * 2^-9 * kFp8Share for the mantissas 0 to 7. Pair products would take a subnormal bf16 for zero.
  constexpr Shorts kSubnormals = {0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860};
  constexpr uint16_t kRebias = (127 - 7 - 8) << 7;

  const __m512i codes = _mm512_cvtepi8_epi16(read<__m256i>(values));
  const Shorts normal = ((Shorts(codes) << 4) & 0x07f0) + kRebias;
  const __mmask32 is_subnormal = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
  const __m512i magnitude =
      _mm512_mask_permutexvar_epi16(__m512i(normal), is_subnormal, codes, __m512i(kSubnormals));
  return Words(Shorts(magnitude) | (Shorts(codes) & 0x8000));
}

#else

constexpr bool kHasPairProducts = false;

// As Bf16(x).
TONIC_INLINE HalfWords narrow_bf16(Floats x) {
  const auto bits = Words(x);
  const Ints is_nan = Ints(bits & 0x7fffffffU) > 0x7f800000;
  return truncate((is_nan ? Words{} + 0x7fff0000U : bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

// Named only in branches that kHasPairProducts discards.
Floats pair_mul_add(Words a, Words b, Floats sums);
Words fp8_as_bf16(const Fp8* values);

#endif

}  // namespace tonic::cpu::TONIC_ISA
