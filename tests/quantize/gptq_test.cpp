#include "quantize/gptq.h"

#include <cmath>
#include <numeric>

#include <gtest/gtest.h>

#include "core/random.h"
#include "quantize/scale_search.h"

namespace tonic {
namespace {

// Inputs in which each column is mostly its neighbour, with some far larger than the rest.
std::vector<float> correlated_hessian(int64_t cols, const Random& random) {
  std::vector<float> hessian(cols * cols);
  const auto size = [&](int64_t col) { return random.below(col, 16) == 0 ? 30.0F : 1.0F; };
  for (int64_t i = 0; i < cols * cols; ++i)
    hessian[i] =
        size(i / cols) * size(i % cols) * std::pow(0.9F, static_cast<float>(std::abs(i / cols - i % cols)));
  return hessian;
}

// The sum of e' H e over the rows.
double loss_after(HostAlgebra& algebra, const ErrorFeedback& feedback, const HostMatrix& values,
                  const Grid& grid, const std::vector<float>& hessian) {
  const int64_t cols = values.cols();
  const int64_t count = values.rows() * cols;
  GridMatrix matrix(grid, count);
  for (int64_t at = 0; at < count; at += grid.block_cols)
    matrix.blocks[at / grid.block_cols] = fit_block(grid, values[0] + at, &feedback.importance()[at % cols],
                                                    &matrix.groups[at / grid.group_cols]);
  feedback.round(algebra, values, grid, 0, matrix);

  std::vector<double> errors(count);
  for (int64_t at = 0; at < count; ++at) {
    EXPECT_LE(matrix.codes[at], grid.top_code());
    errors[at] = values[0][at] -
                 GridLine::of(grid, matrix.blocks[at / grid.block_cols], matrix.groups[at / grid.group_cols])
                     .value_of(matrix.codes[at]);
  }
  double loss = 0;
  for (int64_t at = 0; at < count; ++at) {
    const double* row = &errors[at - at % cols];
    loss += errors[at] * std::inner_product(row, row + cols, &hessian[at % cols * cols], 0.0);
  }
  return loss;
}

TEST(ErrorFeedback, LeavesFarLessInTheOutputsThanRoundingToNearest) {
  const std::pair<Grid, int64_t> cases[] = {{{4, 32}, 32},
                                            {{4, 32}, 352},
                                            {{8, 128}, 384},
                                            {{6, 16, 256, 127}, 256},
                                            {{4, 32, 256, 63, true}, 512}};
  HostAlgebra algebra(2);
  for (int seed = 0; const auto& [grid, cols] : cases) {
    const Random random(++seed);
    const HostMatrix values = algebra.zeros(37, cols);
    for (int64_t at = cols; at < values.rows() * cols; ++at)
      values[0][at] = random.bell(at);  // The first row is zero.
    const std::vector<float> hessian = correlated_hessian(cols, random);
    EXPECT_LT(loss_after(algebra, ErrorFeedback(algebra, hessian.data(), cols, 0.01F), values, grid, hessian),
              loss_after(algebra, ErrorFeedback(cols), values, grid, hessian) / 3)
        << grid.bits << " bits, " << cols << " columns";
  }
}

TEST(ErrorFeedback, WeighsAlikeTheInputsOfAnExpertThatNoTokenChose) {
  HostAlgebra algebra(1);
  const std::vector<float> hessian(size_t{160} * 160);
  const ErrorFeedback feedback(algebra, hessian.data(), 160, 0.01F);
  for (const float importance : feedback.importance()) EXPECT_NEAR(importance, 1.01, 1e-3);
}

}  // namespace
}  // namespace tonic
