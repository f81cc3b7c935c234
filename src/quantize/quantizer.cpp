#include "quantize/quantizer.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/nan_check.h"
#include "core/error.h"
#include "core/host.h"
#include "quantize/scale_search.h"

namespace tonic {
namespace {

std::vector<float> with_inputs_moved(const float* hessian, std::span<const int32_t> places) {
  const int64_t cols = std::ssize(places);
  std::vector<float> moved(cols * cols);
  for (int64_t i = 0; i < cols; ++i) {
    for (int64_t j = 0; j < cols; ++j) moved[places[i] * cols + places[j]] = hessian[i * cols + j];
  }
  return moved;
}

}  // namespace

Quantizer::Quantizer(const ModelSpec& spec, RowReader read_rows, Hessians* hessians, int threads)
    : table_(spec),
      read_rows_(std::move(read_rows)),
      hessians_(hessians),
      threads_(threads > 0 ? threads : usable_cores()) {}

void Quantizer::prepare(int parameter, std::span<const int32_t> col_places) {
  const Parameter& matrix = table_[parameter];
  const int64_t cols = matrix.cols;
  feedbacks_.clear();
  prepared_ = parameter;
  if (hessians_ == nullptr || !Hessians::has(matrix)) {
    while (std::ssize(feedbacks_) < matrix.experts) feedbacks_.emplace_back(cols);
    return;
  }
  // A Hessian's noise falls with the tokens that it has for each column. This damping gave SmolLM2 the least
  // KL.
  constexpr double kDampingAtOneTokenAColumn = 6;
  const double tokens = static_cast<double>(hessians_->tokens() * matrix.active_experts) / matrix.experts;
  const auto damping = static_cast<float>(std::max(0.01, kDampingAtOneTokenAColumn * cols / tokens));
  const std::span<const float> hessians = hessians_->take(parameter);
  for (int64_t expert = 0; expert < matrix.experts; ++expert) {
    const float* hessian = &hessians[expert * cols * cols];
    const std::vector<float> moved = with_inputs_moved(hessian, col_places);
    feedbacks_.emplace_back(hessians_->backend(), threads_, moved.empty() ? hessian : moved.data(), cols,
                            damping);
  }
}

GridMatrix Quantizer::round(int parameter, const StoredPart& part, const Grid& grid) {
  constexpr int64_t kRowsAtOnce = 4096;
  if (parameter != prepared_) prepare(parameter, part.col_places);
  const ErrorFeedback& feedback =
      feedbacks_[part.first_row / (table_[parameter].rows / table_[parameter].experts)];
  const int64_t cols = part.cols;
  GridMatrix matrix(grid, part.rows * cols);

  for (int64_t first = 0; first < part.rows; first += kRowsAtOnce) {
    const int64_t rows = std::min(kRowsAtOnce, part.rows - first);
    values_.resize(rows * cols);
    read_rows_(parameter, part.first_row + first, rows, values_.data());
    part.alter_rows(values_);
    threads_.for_each(rows, [&](int64_t row, int /*worker*/) {
      const float* values = &values_[row * cols];
      const int64_t start = (first + row) * cols;
      require_finite(std::span(values, cols), part.name, start);
      for (int64_t col = 0; col < cols; col += grid.block_cols) {
        const GridMatrix::Factors block = fit_block(grid, values + col, &feedback.importance()[col],
                                                    &matrix.groups[(start + col) / grid.group_cols]);
        require(std::isfinite(block.scale + block.minimum),
                "tensor {} has weights too large for this format's scales", part.name);
        matrix.blocks[(start + col) / grid.block_cols] = block;
      }
    });
    feedback.round(threads_, values_, grid, first, matrix);
  }
  return matrix;
}

}  // namespace tonic
