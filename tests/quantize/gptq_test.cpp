#include "quantize/gptq.h"

#include <cmath>
#include <numeric>

#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "core/random.h"
#include "quantize/scale_search.h"

namespace tonic {
namespace {

Backend* cpu() {
  static const std::unique_ptr<Backend> backend = open_cpu_backend(2, supported_cpu_isas().front());
  return backend.get();
}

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
double loss_after(ThreadPool& threads, const ErrorFeedback& feedback, const std::vector<float>& values,
                  const Grid& grid, const std::vector<float>& hessian) {
  const int64_t cols = std::ssize(feedback.importance());
  const int64_t count = std::ssize(values);
  GridMatrix matrix(grid, count);
  for (int64_t at = 0; at < count; at += grid.block_cols)
    matrix.blocks[at / grid.block_cols] =
        fit_block(grid, &values[at], &feedback.importance()[at % cols], &matrix.groups[at / grid.group_cols]);
  feedback.round(threads, values, grid, 0, matrix);

  std::vector<double> errors(count);
  for (int64_t at = 0; at < count; ++at) {
    EXPECT_LE(matrix.codes[at], grid.top_code());
    errors[at] = values[at] -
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
  const std::pair<Grid, int64_t> cases[] = {
      {{4, 32}, 32},   {{4, 32}, 352},           {{4, 32}, 1312},
      {{8, 128}, 384}, {{6, 16, 256, 127}, 256}, {{4, 32, 256, 63, true}, 512}};
  ThreadPool threads(2);
  for (int seed = 0; const auto& [grid, cols] : cases) {
    const Random random(++seed);
    std::vector<float> values(37 * cols);
    for (int64_t at = cols; at < std::ssize(values); ++at)
      values[at] = random.bell(at);  // The first row is zero.
    const std::vector<float> hessian = correlated_hessian(cols, random);
    EXPECT_LT(loss_after(threads, ErrorFeedback(*cpu(), threads, hessian.data(), cols, 0.01F), values, grid,
                         hessian),
              loss_after(threads, ErrorFeedback(cols), values, grid, hessian) / 3)
        << grid.bits << " bits, " << cols << " columns";
  }
}

TEST(ErrorFeedback, WeighsAlikeTheInputsOfAnExpertThatNoTokenChose) {
  ThreadPool threads(1);
  const std::vector<float> hessian(size_t{160} * 160);
  const ErrorFeedback feedback(*cpu(), threads, hessian.data(), 160, 0.01F);
  for (const float importance : feedback.importance()) EXPECT_NEAR(importance, 1.01, 1e-3);
}

}  // namespace
}  // namespace tonic
