#include "quantize/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/sizes.h"
#include "quantize/scale_search.h"

namespace tonic {
namespace {

constexpr int64_t kBand = 128;

// Turns a symmetric square into the upper triangle U for which it is U' U. False unless it is positive
// definite.
bool factor_square(float* square, int64_t side) {
  for (int64_t k = 0; k < side; ++k) {
    float* pivots = square + k * side;
    if (!(pivots[k] > 0)) return false;
    const float inverse = 1 / std::sqrt(pivots[k]);
    for (int64_t col = 0; col < side; ++col) pivots[col] *= col < k ? 0 : inverse;
    for (int64_t row = k + 1; row < side; ++row) {
      const float factor = pivots[row];
      for (int64_t col = row; col < side; ++col) square[row * side + col] -= factor * pivots[col];
    }
  }
  return true;
}

void invert_upper_triangle(const float* upper, const HostMatrix& inverse) {
  const int64_t side = inverse.cols();
  for (int64_t row = side; row-- > 0;) {
    float* target = inverse[row];
    target[row] = 1;
    for (int64_t k = row + 1; k < side; ++k) {
      const float factor = upper[row * side + k];
      for (int64_t col = k; col < side; ++col) target[col] -= factor * inverse[k][col];
    }
    for (int64_t col = row; col < side; ++col) target[col] /= upper[row * side + row];
  }
}

}  // namespace

ErrorFeedback::ErrorFeedback(HostAlgebra& algebra, const float* hessian, int64_t cols, float damping)
    : order_(cols), importance_(cols) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int64_t col) { return hessian[col * cols + col]; });
  while (!factor(algebra, hessian, damping)) {
    require(damping < 1e3F, "the calibration text gives activations that are not finite");
    damping *= 4;
  }
}

// It finds U = L' for H scaled to a diagonal of ones, so that single precision is enough. A panel has some
// consecutive columns of U, down to the diagonal, and is found a square at a time from the panels before it.
bool ErrorFeedback::factor(HostAlgebra& algebra, const float* hessian, float damping) {
  const int64_t cols = std::ssize(order_);
  const auto diagonal = [&](int64_t place) { return hessian[order_[place] * (cols + 1)]; };
  const float least =
      std::max(1e-3F * diagonal(cols / 2), 1e-20F);  // For inputs that the text never stirred.
  std::vector<float> norms(cols);
  for (int64_t place = 0; place < cols; ++place) norms[place] = std::sqrt(diagonal(place) + least);

  std::vector<HostMatrix> panels;
  std::vector<HostMatrix> inverses;  // Of their last squares.
  const HostMatrix scratch = algebra.zeros(kBand, kBand);
  for (int64_t left = 0; left < cols; left += kBand) {
    const int64_t width = std::min(kBand, cols - left);
    const HostMatrix& panel = panels.emplace_back(algebra.zeros(left + width, width));
    for (int64_t top = 0; top <= left; top += kBand) {
      const int64_t height = std::min(kBand, cols - top);
      const Tensor rest = scratch.tensor().view(0, height, width);
      std::fill_n(scratch[0], rest.count(), 0.0F);
      if (top > 0)
        algebra.add_product(panels[top / kBand].tensor().slice(0, top), panel.tensor().slice(0, top), rest);
      float* square = top < left ? scratch[0] : panel[top];
      for (int64_t row = top; row < top + height; ++row) {
        for (int64_t col = left; col < left + width; ++col) {
          const float entry = row == col
                                  ? 1 + damping
                                  : hessian[order_[row] * cols + order_[col]] / (norms[row] * norms[col]);
          const int64_t at = (row - top) * width + col - left;
          square[at] = entry - scratch[0][at];
        }
      }
      if (top < left)
        algebra.add_product(inverses[top / kBand].tensor(), rest, panel.tensor().slice(top, height));
    }
    if (!factor_square(panel[left], width)) return false;
    invert_upper_triangle(panel[left], inverses.emplace_back(algebra.zeros(width, width)));
  }

  std::vector<float> firsts(cols);  // Of L's columns.
  for (int64_t place = 0; place < cols; ++place) {
    firsts[place] = norms[place] * panels[place / kBand][place][place % kBand];
    importance_[order_[place]] = firsts[place] / norms[cols / 2] * firsts[place] / norms[cols / 2];
  }
  for (const HostMatrix& panel : panels) {
    const HostMatrix& band = bands_.emplace_back(algebra.zeros(panel.cols(), panel.rows()));
    algebra.threads().for_each(band.rows(), [&](int64_t row, int /*worker*/) {
      const float norm = norms[band.cols() - band.rows() + row];
      for (int64_t col = 0; col < band.cols(); ++col) band[row][col] = norm * panel[col][row] / firsts[col];
    });
  }
  return true;
}

// The rows are independent, so they are the lanes of every loop, and the matrices here have a row for each
// column.
void ErrorFeedback::round(HostAlgebra& algebra, const HostMatrix& values, const Grid& grid, int64_t first_row,
                          GridMatrix& matrix) const {
  constexpr int64_t kLanes = 32;
  const int64_t rows = values.rows();
  const int64_t cols = values.cols();
  const auto top_code = static_cast<float>(grid.top_code());
  const auto round_one = [&](int64_t row, int64_t col, float correction) {
    const int64_t at = (first_row + row) * cols + col;
    const GridLine line =
        GridLine::of(grid, matrix.blocks[at / grid.block_cols], matrix.groups[at / grid.group_cols]);
    const float code = line.nearest_code(values[row][col] + correction, line.inverse(), top_code);
    matrix.codes[at] = static_cast<uint8_t>(code);
    return values[row][col] - line.value_of(code);
  };
  if (bands_.empty()) {
    return algebra.threads().for_each(rows, [&](int64_t row, int /*worker*/) {
      for (int64_t col = 0; col < cols; ++col) round_one(row, col, 0);
    });
  }

  const HostMatrix corrections = algebra.zeros(cols, round_up(rows, kLanes));
  const HostMatrix errors = algebra.zeros(kBand, corrections.cols());
  for (size_t index = bands_.size(); index-- > 0;) {
    const HostMatrix& band = bands_[index];
    const int64_t first = band.cols() - band.rows();
    algebra.threads().for_each(ceil_div(rows, kLanes), [&](int64_t strip, int /*worker*/) {
      const int64_t top = strip * kLanes;
      float own_errors[kBand][kLanes] = {};
      for (int64_t j = band.rows(); j-- > 0;) {
        float sums[kLanes];
        std::copy_n(corrections[first + j] + top, kLanes, sums);
        for (int64_t i = j + 1; i < band.rows(); ++i) {
          const float share = band[i][first + j];
#pragma GCC unroll 32
          for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += share * own_errors[i][lane];
        }
        for (int64_t lane = 0; lane < std::min(kLanes, rows - top); ++lane)
          own_errors[j][lane] = round_one(top + lane, order_[first + j], sums[lane]);
        std::copy_n(own_errors[j], kLanes, errors[j] + top);
      }
    });
    if (index > 0)
      algebra.add_product(band.tensor(), errors.tensor().slice(0, band.rows()),
                          corrections.tensor().slice(0, band.cols()));
  }
}

}  // namespace tonic
