#pragma once

// Choosing the scales and minimums of a row's groups.

#include <algorithm>

#include "checkpoint/quantized/grid.h"

namespace tonic {

// The values of one group's codes: code x step + start.
struct GridLine {
  float step;
  float start;

  static GridLine of(const Grid& grid, GridMatrix::Factors block, GridMatrix::Multiples group = {}) {
    const float step = block.scale * static_cast<float>(group.scale);
    return {step,
            -step * static_cast<float>(grid.zero()) - block.minimum * static_cast<float>(group.minimum)};
  }

  float inverse() const { return step != 0 ? 1 / step : 0; }
  float value_of(float code) const { return code * step + start; }

  float nearest_code(float value, float inverse, float top_code) const {
    constexpr float kRounder = 0x1.8p23F;
    return std::min(std::max(0.0F, (value - start) * inverse), top_code) + kRounder - kRounder;
  }
};

// The factors of a block, and the multiples of its groups, with which rounding to nearest leaves the least
// squared error, as `importance` weighs each column's.
GridMatrix::Factors fit_block(const Grid& grid, const float* values, const float* importance,
                              GridMatrix::Multiples* groups);

}  // namespace tonic
