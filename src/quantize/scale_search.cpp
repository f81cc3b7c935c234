#include "quantize/scale_search.h"

#include <array>
#include <cmath>
#include <limits>
#include <span>

namespace tonic {
namespace {

using Factors = GridMatrix::Factors;
using Multiples = GridMatrix::Multiples;

class GroupFit {
 public:
  GroupFit(const Grid& grid, const float* values, const float* importance)
      : grid_(grid), values_(values), importance_(importance) {}

  // It tries scales from a little wider than the values to one that clips their ends. Each gives codes, to
  // which the factors are then fitted by least squares.
  Factors best_factors() const {
    constexpr int kTries = 16;
    const auto [least, most] = std::ranges::minmax(std::span(values_, grid_.group_cols));
    const float low = std::min(least, 0.0F);
    const float range = grid_.has_minimums ? most - low : -least > most ? -least : -most;
    const auto steps = static_cast<float>(grid_.has_minimums ? grid_.top_code() : grid_.zero());
    Best<Factors> best;
    for (int attempt = 0; attempt < kTries; ++attempt) {
      const float stretch = 1 + static_cast<float>(attempt - 4) / (4 * steps);
      const Factors factors = refitted({range / (steps * stretch), grid_.has_minimums ? -low / stretch : 0});
      best.offer(factors, error_of(GridLine::of(grid_, factors)));
    }
    return best.choice;
  }

  // Of those next to the ratios of the group's own factors to the block's.
  Multiples best_multiples(Factors own, Factors block) const {
    const int lowest = grid_.has_minimums ? 0 : -grid_.most_multiple;
    const auto near = [&](float value, float unit, int shift) {
      return static_cast<int8_t>(std::clamp(
          unit != 0 ? static_cast<int>(std::lround(value / unit)) + shift : 0, lowest, grid_.most_multiple));
    };
    Best<Multiples> best;
    for (int i = 0; i < (grid_.has_minimums ? 9 : 3); ++i) {
      const Multiples multiples{near(own.scale, block.scale, i % 3 - 1),
                                near(own.minimum, block.minimum, i / 3 - 1)};
      best.offer(multiples, error_of(GridLine::of(grid_, block, multiples)));
    }
    return best.choice;
  }

 private:
  template <class Choice>
  struct Best {
    Choice choice{};
    float error = std::numeric_limits<float>::infinity();

    void offer(Choice candidate, float its_error) {
      if (its_error < error) *this = {candidate, its_error};
    }
  };

  float error_of(GridLine line) const {
    const float inverse = line.inverse();
    const auto top = static_cast<float>(grid_.top_code());
    float error = 0;
#pragma omp simd reduction(+ : error)
    for (int64_t i = 0; i < grid_.group_cols; ++i) {
      const float miss = values_[i] - line.value_of(line.nearest_code(values_[i], inverse, top));
      error += importance_[i] * miss * miss;
    }
    return error;
  }

  // The sums are weighted, and are of ones, levels (l) and values (v).
  Factors refitted(Factors factors) const {
    const GridLine line = GridLine::of(grid_, factors);
    const float inverse = line.inverse();
    const auto top = static_cast<float>(grid_.top_code());
    const auto zero = static_cast<float>(grid_.zero());
    float ones = 0;
    float l = 0;
    float v = 0;
    float ll = 0;
    float lv = 0;
#pragma omp simd reduction(+ : ones, l, v, ll, lv)
    for (int64_t i = 0; i < grid_.group_cols; ++i) {
      const float level = line.nearest_code(values_[i], inverse, top) - zero;
      ones += importance_[i];
      l += importance_[i] * level;
      v += importance_[i] * values_[i];
      ll += importance_[i] * level * level;
      lv += importance_[i] * level * values_[i];
    }
    if (const float determinant = ones * ll - l * l; grid_.has_minimums && determinant > 0) {
      const Factors both{(ones * lv - l * v) / determinant, (l * lv - ll * v) / determinant};
      return both.scale >= 0 && both.minimum >= 0 ? both : factors;
    }
    return !grid_.has_minimums && ll > 0 ? Factors{lv / ll} : factors;
  }

  const Grid& grid_;
  const float* values_;
  const float* importance_;
};

Factors as_stored(const Grid& grid, Factors factors) {
  const auto rounded = [&](float value) {
    return grid.factor_type == DType::bf16 ? static_cast<float>(Bf16(value)) : static_cast<float>(F16(value));
  };
  return {rounded(factors.scale), rounded(factors.minimum)};
}

}  // namespace

// The search is much of an export's time, so it also has a version in AVX2. Clang cannot flatten such
// versions.
#if defined(__x86_64__) && !defined(__clang__)
#define TONIC_ALSO_IN_AVX2 __attribute__((target_clones("avx2", "default"), flatten))
#else
#define TONIC_ALSO_IN_AVX2
#endif

TONIC_ALSO_IN_AVX2 Factors fit_block(const Grid& grid, const float* values, const float* importance,
                                     Multiples* groups) {
  constexpr int kMostGroups = 16;
  const auto group = [&](int64_t index) {
    return GroupFit(grid, values + index * grid.group_cols, importance + index * grid.group_cols);
  };
  const int64_t count = grid.block_cols / grid.group_cols;
  if (count == 1) return as_stored(grid, group(0).best_factors());

  std::array<Factors, kMostGroups> own;
  Factors largest;
  for (int64_t index = 0; index < count; ++index) {
    own[index] = group(index).best_factors();
    largest = {std::max(largest.scale, std::abs(own[index].scale)),
               std::max(largest.minimum, own[index].minimum)};
  }
  const auto most = static_cast<float>(grid.most_multiple);
  const Factors block = as_stored(grid, {largest.scale / most, largest.minimum / most});
  for (int64_t index = 0; index < count; ++index)
    groups[index] = group(index).best_multiples(own[index], block);
  return block;
}

}  // namespace tonic
