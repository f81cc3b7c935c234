#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tonic {

// Counter-based random numbers: draw `i` is a function of the key and `i` alone. Any thread or device can
// compute any draw, and there is no state to save.
class Random {
 public:
  TONIC_PORTABLE explicit Random(uint64_t seed) : key_(mix(seed + kGoldenRatio)) {}

  // An independent stream, such as one for each tensor or position.
  TONIC_PORTABLE Random fork(uint64_t stream) const { return Random(~bits(stream)); }

  TONIC_PORTABLE uint64_t bits(uint64_t i) const { return mix(key_ + (i + 1) * kGoldenRatio); }

  // Uniform on [0, bound), with a bias below bound / 2^64.
  TONIC_PORTABLE uint64_t below(uint64_t i, uint64_t bound) const { return bits(i) % bound; }

  // Uniform on (0, 1), never at either end.
  TONIC_PORTABLE float uniform(uint64_t i) const {
    return (static_cast<float>(static_cast<uint32_t>(bits(i) >> 41)) + 0.5F) * 0x1p-23F;
  }

  // Bell-shaped with mean 0 and variance 1, within +-3.47: the sum of four uniform draws.
  TONIC_PORTABLE float bell(uint64_t i) const {
    const uint64_t word = bits(i);
    const uint64_t pairs = (word & 0x0000ffff0000ffffULL) + ((word >> 16) & 0x0000ffff0000ffffULL);
    const auto sum = static_cast<int32_t>((pairs + (pairs >> 32)) & 0xfffffU);
    return static_cast<float>(sum - 2 * 0xffff) * (1.7320508F / 0x1p16F);
  }

 private:
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15ULL;

  // The SplitMix64 finalizer.
  TONIC_PORTABLE static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace tonic
