#pragma once

// A loader is how one encoding's weights reach the tensor cores. The GEMM kernels are templates over these.
//
// A direct loader's codes are what the tensor cores multiply, straight from shared memory. With a widening
// one, a lane holds a chunk of 16 bytes of codes in its registers, and the loader turns that into pairs of
// bf16: see widening.cuh.

#include "backend/gpu/cuda/ptx/widen.cuh"
#include "backend/gpu/floats.cuh"
#include "core/integer_codes.h"
#include "ops/backend.h"

namespace tonic::gpu {

template <class T, bool kBlocks = false>
struct DirectLoader {
  using Element = T;
  static constexpr int kChunkValues = sizeof(uint4) / sizeof(T);
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;  // Then so are the activations.
  static constexpr int kParts = 1;
  static constexpr float kSumFactor = 1;
  static constexpr bool kHasBlockScales = kBlocks;
  static constexpr bool kHasRowScales = kIsFp8 && !kBlocks;
};

// Calls build(loader), for an op whose activations have the dtype of its weight.
template <class Build>
Kernel for_direct_loader(const Linear& op, const Build& build) {
  if (op.weight.group_scales()) return build(DirectLoader<Fp8, true>{});
  return op.weight.scales ? build(DirectLoader<Fp8>{}) : build(DirectLoader<Bf16>{});
}

// A widening loader is made from the scale of a chunk, and has:
//
//   kChunkValues     how many values a chunk holds
//   kParts           into how many a row is split, to be summed apart
//   Scale            how a scale is stored
//   kHasRowScales    whether a row has one scale, which is applied to its sums. If not, chunks have scales
//   kScalesEachChunk whether every chunk has its own, which are then worth keeping in shared memory
//   kSumFactor       a power of two that its values lack, and that their sums are given
//   is_usual(scale)  whether pair<true>() is enough, which may be quicker than pair<false>()
//   pair(chunk, i)   the chunk's values 2i and 2i + 1
struct WideningLoader {
  static constexpr bool kIsFp8 = false;
  static constexpr int kParts = 2;
  static constexpr float kSumFactor = 1;
};

// Undoes widen_fp4()'s factor and applies a block's exponent. One multiply does both up to kUsual, which is
// far above any trained weight's.
class Mxfp4Loader : public WideningLoader {
 public:
  using Scale = uint8_t;
  static constexpr int kChunkValues = 32;
  static constexpr bool kHasRowScales = false;
  static constexpr bool kScalesEachChunk = true;

  __device__ explicit Mxfp4Loader(uint32_t exponent)
      : first_(exponent == 0 ? 0 : (min(exponent, kUsual) + 126) * kExponents),
        second_((max(exponent, kUsual) - 1) * kExponents) {}

  __device__ static bool is_usual(uint32_t exponent) { return exponent <= kUsual; }

  template <bool kIsUsual>
  __device__ uint32_t pair(const uint32_t (&chunk)[4], int i) const {
    const uint32_t scaled = multiply_pairs(widen_fp4(chunk[i / 4], i % 4), first_);
    return kIsUsual ? scaled : multiply_pairs(scaled, second_);
  }

 private:
  static constexpr uint32_t kUsual = 128;
  static constexpr uint32_t kExponents = 0x00800080;

  uint32_t first_;
  uint32_t second_;
};

// A code is exact in bf16. Times a group's scale, it is rounded.
template <bool kGrouped>
class Fp8Loader : public WideningLoader {
 public:
  using Scale = float;
  static constexpr int kChunkValues = 16;
  static constexpr bool kHasRowScales = !kGrouped;
  static constexpr bool kScalesEachChunk = false;

  __device__ explicit Fp8Loader(float scale) : scale_(scale) {}

  __device__ static bool is_usual(float /*scale*/) { return true; }

  template <bool kIsUsual>
  __device__ uint32_t pair(const uint32_t (&chunk)[4], int i) const {
    const uint32_t codes = i % 2 == 0 ? widen_fp8<0, 1>(chunk[i / 2]) : widen_fp8<2, 3>(chunk[i / 2]);
    if constexpr (!kGrouped) return codes;
    return pack_bf16(half_of_pair<Bf16>(codes, 0) * scale_, half_of_pair<Bf16>(codes, 1) * scale_);
  }

 private:
  float scale_;
};

template <int kWords>
struct alignas(kWords == 2 ? 8 : 4) Record {
  uint32_t words[kWords];
};

// An encoding of core/integer_codes.h. The scale and the offset are rounded to bf16, and so is the weight
// that they make.
//
// A code's bits are taken for a tiny bf16 as they stand, so one multiply-add makes two weights. To make up
// for that in full, the scale would overflow: the rest is left to kSumFactor.
template <class Format>
class IntegerLoader : public WideningLoader {
 public:
  static constexpr IntegerFormat kFormat = Format::kValue;
  static constexpr int kChunkValues = 4 * kFormat.values_in_word();
  static constexpr int kParts = 4;  // Widening is so much of the work that it needs more warps.
  static constexpr bool kHasRowScales = false;
  static constexpr bool kScalesEachChunk = false;
  static constexpr float kSumFactor = 0x1p24F;
  using Scale = std::conditional_t<kFormat.record_bytes() == 2, uint16_t, Record<1 + kFormat.high_words()>>;

  __device__ explicit IntegerLoader(uint32_t scale) : groups_{Group(scale, 0)} {}

  template <int kWords>
  __device__ explicit IntegerLoader(const Record<kWords>& record)
      : groups_{Group(record.words[0], 0), Group(record.words[0], 1)} {
    for (int i = 1; i < kWords; ++i) high_[i - 1] = record.words[i];
  }

  __device__ static bool is_usual(const auto& /*scale*/) { return true; }

  template <bool kIsUsual>
  __device__ uint32_t pair(const uint32_t (&chunk)[4], int i) const {
    const Group& group = groups_[kFormat.pairs_groups() ? i / 8 : 0];
    const int octet = i / 4;
    const int second = i % 2;
    if constexpr (kFormat.bits() == 4) {  // A high nibble stays where it is, and counts 16 times over.
      constexpr uint32_t kSixteenths = 0x3d803d80;
      return multiply_add_pairs(chunk[octet] >> i / 2 % 2 * 8 & 0x000f000f << 4 * second,
                                second ? multiply_pairs(group.step, kSixteenths) : group.step, group.base);
    }
    const uint32_t codes = kFormat.has_table() ? look_up(chunk[octet], i % 4)
                                               : spread_bytes(quad(chunk, octet, second), i / 2 % 2);
    return multiply_add_pairs(kCentresCodes ? subtract_pairs(codes, kFormat.centre() * 0x00010001) : codes,
                              group.step, group.base);
  }

 private:
  // Otherwise the centre is taken from the offset. A byte's centre is so large that rounding would then lose
  // it.
  static constexpr bool kCentresCodes = kFormat.has_offsets && kFormat.bits() == 8;

  // A weight is its code times `step`, plus `base`. Each is in both halves.
  struct Group {
    uint32_t step;
    uint32_t base;

    Group() = default;

    __device__ Group(uint32_t factors, int half) {
      constexpr float kLeast = 0x1p-109F;  // The least bf16, times kSumFactor.
      const float scaled = half_of_pair<F16>(factors, half) * (1 / kLeast);
      step = pack_bf16(scaled, scaled);
      const float centre = kCentresCodes ? 0 : kFormat.centre() * (kLeast / kSumFactor);
      if constexpr (kFormat.has_offsets) {
        const float offset = half_of_pair<F16>(factors, 1) * (1 / kSumFactor);
        const float sum = kCentresCodes ? offset : fmaf(half_of_pair<Bf16>(step, 1), -centre, offset);
        base = pack_bf16(sum, sum);
      } else {
        base = multiply_pairs(step, (0x8000 + kFormat.centre()) * 0x00010001U);
      }
    }
  };

  __device__ static uint32_t look_up(uint32_t octet, int pair) {
    constexpr LevelTable kTable = level_table(kFormat.codes);
    const auto found = [&](int half) { return look_up_nibbles(kTable.low, kTable.high, octet >> 16 * half); };
    return spread_bytes(__byte_perm(found(0), found(1), 0x5410 + 0x2222 * (pair / 2)), pair % 2);
  }

  // Four whole codes.
  __device__ uint32_t quad(const uint32_t (&chunk)[4], int octet, int second) const {
    if constexpr (kFormat.values_in_word() == 4) return chunk[2 * octet + second];
    constexpr int kHighBits = kFormat.high_words();
    const int place = (2 * octet + second) * kHighBits;
    const uint32_t high = high_[place / 8];
    return merge_bits(place % 8 < 4 ? high << (4 - place % 8) : high >> (place % 8 - 4),
                      ((1 << kHighBits) - 1) * 0x10101010, chunk[octet] >> 4 * second & 0x0f0f0f0f);
  }

  Group groups_[2];
  uint32_t high_[2] = {};
};

template <class Build>
Kernel for_integer_loader(const Encoding& encoding, const Build& build) {
  return with_integer_format(
      encoding, [&]<class Format>(Format) { return build(std::type_identity<IntegerLoader<Format>>{}); });
}

// Calls build(std::type_identity<Loader>), for an encoded weight beside bf16 activations.
template <class Build>
Kernel for_widening_loader(const Encoding& encoding, const Build& build) {
  if (encoding.is_integer()) return for_integer_loader(encoding, build);
  if (encoding == kMxfp4) return build(std::type_identity<Mxfp4Loader>{});
  if (encoding.is_grouped()) return build(std::type_identity<Fp8Loader<true>>{});
  return build(std::type_identity<Fp8Loader<false>>{});
}

}  // namespace tonic::gpu
