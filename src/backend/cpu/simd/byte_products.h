#pragma once

// Like instructions.h, what differs between instruction sets in products of bytes. Each set defines:
//
//   store_bytes(target, levels)   the low byte of each lane
//   look_up_bytes(table, codes)   each byte, which is under 16, replaced by that entry of the table
//   ByteSums<kBits>               sums of quads' dot products, with an output in each lane
//
// ByteSums::add(codes, inputs, index, count) takes the index-th of `count` quads: in each lane four unsigned
// codes of kBits, beside the same four signed inputs. The sums are exact. They are of the levels if they
// start from minus kCentre times the inputs' sum.

#include "backend/cpu/simd/vectors.h"
#include "core/integer_codes.h"

namespace tonic::cpu::TONIC_ISA {

#if defined(__AVX512BW__)

TONIC_INLINE void store_bytes(int8_t* target, Ints levels) {
  write(target, _mm512_cvtepi32_epi8(__m512i(levels)));
}

TONIC_INLINE Words look_up_bytes(LevelTable table, Words codes) {
  const auto low = static_cast<int64_t>(table.low);
  const auto high = static_cast<int64_t>(table.high);
  return Words(_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), __m512i(codes)));
}

// Of unsigned by signed bytes, added in pairs.
TONIC_INLINE Words pair_products(Words a, Words b) {
  return Words(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
TONIC_INLINE Ints add_halves(Words pairs) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}
TONIC_INLINE Words magnitudes(Words bytes) { return Words(_mm512_abs_epi8(__m512i(bytes))); }
TONIC_INLINE Words with_signs(Words bytes, Words signs) {
  return Words(
      _mm512_mask_sub_epi8(__m512i(bytes), _mm512_movepi8_mask(__m512i(signs)), __m512i{}, __m512i(bytes)));
}

#elif defined(__AVX2__)

TONIC_INLINE void store_bytes(int8_t* target, Ints levels) {
  const auto halves = __m128i(truncate(Words(levels) & 0xff));
  write(target, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

TONIC_INLINE Words look_up_bytes(LevelTable table, Words codes) {
  const auto low = static_cast<int64_t>(table.low);
  const auto high = static_cast<int64_t>(table.high);
  return Words(_mm256_shuffle_epi8(_mm256_set_epi64x(high, low, high, low), __m256i(codes)));
}

TONIC_INLINE Words pair_products(Words a, Words b) {
  return Words(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
TONIC_INLINE Ints add_halves(Words pairs) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}
TONIC_INLINE Words magnitudes(Words bytes) { return Words(_mm256_abs_epi8(__m256i(bytes))); }
TONIC_INLINE Words with_signs(Words bytes, Words signs) {
  return Words(_mm256_sign_epi8(__m256i(bytes), __m256i(signs)));
}

#else

TONIC_INLINE void store_bytes(int8_t* target, Ints levels) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = static_cast<int8_t>(levels[lane]);
}

TONIC_OUT_OF_LINE inline Words look_up_bytes(LevelTable table, Words codes) {
  Words found{};
  for (int i = 0; i < 4 * kLanes; ++i) found[i / 4] |= table[codes[i / 4] >> (i % 4 * 8) & 15] << (i % 4 * 8);
  return found;
}

#endif

#if defined(__AVX2__) && !defined(__AVX512VNNI__)

// Pairs of products are summed in 16 bits for as long as that cannot overflow. With codes of eight bits even
// one pair could, so there the level's sign moves to the input.
template <int kBits>
class ByteSums {
 public:
  static constexpr int kCentre = kBits == 8 ? 0 : 1 << (kBits - 1);

  TONIC_INLINE void start(int32_t value) { total_ = Ints{} + (kBits == 8 ? 0 : value); }

  TONIC_INLINE void add(Words codes, uint32_t inputs, int index, int count) {
    constexpr int kRun = kBits == 8 ? 1 : 1 << (7 - kBits);
    const Words levels = codes ^ 0x80808080U;
    const auto products =
        Shorts(kBits == 8 ? pair_products(magnitudes(levels), with_signs(Words{} + inputs, levels))
                          : pair_products(codes, Words{} + inputs));
    pairs_ = index % kRun == 0 ? products : pairs_ + products;
    asm("" : "+v"(pairs_));  // Or GCC adds in another order, for which it has no registers.
    if (index % kRun == kRun - 1 || index == count - 1) {
      total_ += add_halves(Words(pairs_));
      if (kRun < 8) asm("" : "+v"(total_));
    }
  }

  TONIC_INLINE Ints total() const { return total_; }

 private:
  using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

  Shorts pairs_{};
  Ints total_{};
};

#else

#if defined(__AVX512VNNI__)

TONIC_INLINE Ints add_quad_products(Ints sums, Words codes, uint32_t inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(Words{} + inputs)));
}

#else

TONIC_OUT_OF_LINE inline Ints add_quad_products(Ints sums, Words codes, uint32_t inputs) {
  for (int shift = 0; shift < 32; shift += 8)
    sums += Ints(codes >> shift & 0xff) * int32_t{static_cast<int8_t>(inputs >> shift)};
  return sums;
}

#endif

template <int kBits>
class ByteSums {
 public:
  static constexpr int kCentre = 1 << (kBits - 1);

  TONIC_INLINE void start(int32_t value) { total_ = Ints{} + value; }
  TONIC_INLINE void add(Words codes, uint32_t inputs, int /*index*/, int /*count*/) {
    total_ = add_quad_products(total_, codes, inputs);
  }
  TONIC_INLINE Ints total() const { return total_; }

 private:
  Ints total_{};
};

#endif

}  // namespace tonic::cpu::TONIC_ISA
