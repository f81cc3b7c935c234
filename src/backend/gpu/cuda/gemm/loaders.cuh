#pragma once

// A loader is how one encoding's weights reach the tensor cores. The GEMM kernels are templates over these.
//
// A direct loader's codes are what the tensor cores multiply, straight from shared memory. With a widening
// one, a lane holds a chunk of 16 bytes of codes in its registers, and the loader turns that into pairs of
// bf16: see widening.cuh.

#include "backend/gpu/cuda/ptx/widen.cuh"
#include "backend/gpu/floats.cuh"
#include "ops/backend.h"

namespace tonic::gpu {

template <class T, bool kBlocks = false>
struct DirectLoader {
  using Element = T;
  static constexpr int kChunkValues = sizeof(uint4) / sizeof(T);
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;  // Then so are the activations.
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
//   Scale            how a scale is stored
//   kHasRowScales    whether a row has one scale, which is applied to its sums. If not, chunks have scales
//   kScalesEachChunk whether every chunk has its own, which are then worth keeping in shared memory
//   is_usual(scale)  whether pair<true>() is enough, which may be quicker than pair<false>()
//   pair(chunk, i)   the chunk's values 2i and 2i + 1
struct WideningLoader {
  static constexpr bool kIsFp8 = false;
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

// Calls build(std::type_identity<Loader>), for an encoded weight beside bf16 activations.
template <class Build>
Kernel for_widening_loader(const Encoding& encoding, const Build& build) {
  if (encoding == kMxfp4) return build(std::type_identity<Mxfp4Loader>{});
  if (encoding.is_grouped()) return build(std::type_identity<Fp8Loader<true>>{});
  return build(std::type_identity<Fp8Loader<false>>{});
}

}  // namespace tonic::gpu
