#include "quantize/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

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

// Replaces a square by the X for which it is U' X. Its rows are `stride` apart.
void solve_square(const float* upper, float* square, int64_t stride) {
  for (int64_t row = 0; row < kBand; ++row) {
    float sums[kBand];
    std::copy_n(square + row * stride, kBand, sums);
    for (int64_t k = 0; k < row; ++k) {
      const float factor = upper[k * kBand + row];
      for (int64_t col = 0; col < kBand; ++col) sums[col] -= factor * square[k * stride + col];
    }
    for (int64_t col = 0; col < kBand; ++col)
      square[row * stride + col] = sums[col] / upper[row * (kBand + 1)];
  }
}

// Runs ops one at a time.
class Launcher {
 public:
  explicit Launcher(Backend& backend) : backend_(backend) {}

  void operator()(const Op& op) {
    check(op);
    const Kernel kernel = backend_.prepare(op);
    if (kernel.workspace_bytes > bytes_) {
      backend_.synchronize();
      bytes_ = kernel.workspace_bytes;
      workspace_ = backend_.allocate(bytes_);
    }
    kernel.launch(workspace_.get());
  }

 private:
  Backend& backend_;
  DeviceMemory workspace_;
  int64_t bytes_ = 0;
};

}  // namespace

ErrorFeedback::ErrorFeedback(Backend& backend, ThreadPool& threads, const float* hessian, int64_t cols,
                             float damping)
    : backend_(&backend),
      order_(cols),
      norms_(cols),
      importance_(cols),
      pool_(std::make_unique<Pool>(backend)) {
  const auto diagonal = [&](int64_t col) { return hessian[col * (cols + 1)]; };
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, diagonal);
  const float least =
      std::max(1e-3F * diagonal(order_[cols / 2]), 1e-20F);  // For inputs that the text never stirred.
  for (int64_t place = 0; place < cols; ++place) norms_[place] = std::sqrt(diagonal(order_[place]) + least);

  for (int64_t first = 0; first < cols; first += kBand) {
    const int64_t size = std::min(kBand, cols - first);
    bands_.push_back({first, size, first > 0 ? pool_->add(DType::f32, size, first) : Tensor{},
                      std::vector<float>(size * size)});
  }
  pool_->allocate();
  while (!factor(threads, hessian, damping)) {
    require(damping < 1e3F, "the calibration text gives activations that are not finite");
    damping *= 4;
  }

  for (const Band& band : bands_) {
    for (int64_t i = 0; i < band.size; ++i) {
      const float weight = norms_[band.first + i] * band.diagonal(i) / norms_[cols / 2];
      importance_[order_[band.first + i]] = weight * weight;
    }
  }
}

// It finds U = L' a band of rows at a time: they are H's, less the product of the band's part of L with the
// rows of U above. The device keeps U in strips of columns, so that the product can skip those that are done.
bool ErrorFeedback::factor(ThreadPool& threads, const float* hessian, float damping) {
  const int64_t cols = std::ssize(order_);
  const int64_t width = std::min(8 * kBand, round_up(cols, kBand));
  Pool pool(*backend_);
  std::vector<Tensor> strips;
  for (int64_t first = 0; first < cols; first += width)
    strips.push_back(pool.add(DType::f32, std::min(first + width, cols), width));
  const Tensor products = pool.add(DType::f32, std::ssize(strips) * kBand, width);
  pool.allocate();
  Launcher launch(*backend_);

  std::vector<float> rows(products.count());  // The band's, strip by strip.
  const auto square_of = [&](const Band& other) {
    return &rows[other.first / width * kBand * width + other.first % width];
  };
  std::vector<std::vector<float>> lefts(bands_.size());
  for (size_t index = 0; index < bands_.size(); ++index) {
    Band& band = bands_[index];
    const int64_t first_strip = band.first / width;
    if (band.left) {
      backend_->upload(band.left, std::exchange(lefts[index], {}).data());
      for (int64_t strip = first_strip; strip < std::ssize(strips); ++strip)
        launch(LinearInputGrad{.d_out = band.left,
                               .weight = strips[strip].slice(0, band.first),
                               .d_x = products.slice(strip * kBand, band.size)});
      backend_->download(products.slice(first_strip * kBand, products.rows - first_strip * kBand),
                         &rows[first_strip * kBand * width]);
    }
    const auto subtract_from_hessian = [&](const Band& other, float* target, int64_t stride) {
      for (int64_t i = 0; i < band.size; ++i) {
        for (int64_t j = 0; j < other.size; ++j) {
          const int64_t row = band.first + i;
          const int64_t col = other.first + j;
          const float entry = row == col
                                  ? 1 + damping
                                  : hessian[order_[row] * cols + order_[col]] / (norms_[row] * norms_[col]);
          target[i * stride + j] = entry - square_of(other)[i * width + j];
        }
      }
    };
    subtract_from_hessian(band, band.square.data(), band.size);
    if (!factor_square(band.square.data(), band.size)) return false;

    threads.for_each(bands_.size() - index - 1, [&](int64_t later, int /*worker*/) {
      const Band& other = bands_[index + 1 + later];
      float* square = square_of(other);
      subtract_from_hessian(other, square, width);
      solve_square(band.square.data(), square, width);
      std::vector<float>& left = lefts[index + 1 + later];
      left.resize(other.left.count());
      for (int64_t j = 0; j < other.size; ++j) {
        for (int64_t i = 0; i < kBand; ++i) left[j * other.first + band.first + i] = square[i * width + j];
      }
    });
    for (int64_t i = 0; i < kBand; ++i)
      std::fill_n(&rows[(first_strip * kBand + i) * width], band.first % width + kBand, 0.0F);
    for (int64_t strip = first_strip; strip < std::ssize(strips); ++strip)
      backend_->upload_rows(strips[strip], band.first, band.size, &rows[strip * kBand * width]);
  }
  backend_->synchronize();
  return true;
}

// The rows are independent, so they are the lanes of every loop, and the matrices here have a row for each
// column.
void ErrorFeedback::round(ThreadPool& threads, std::span<const float> values, const Grid& grid,
                          int64_t first_row, GridMatrix& matrix) const {
  constexpr int64_t kLanes = 32;
  const int64_t cols = std::ssize(importance_);
  const int64_t rows = std::ssize(values) / cols;
  const auto top_code = static_cast<float>(grid.top_code());
  const auto round_one = [&](int64_t row, int64_t col, float correction) {
    const int64_t at = (first_row + row) * cols + col;
    const GridLine line =
        GridLine::of(grid, matrix.blocks[at / grid.block_cols], matrix.groups[at / grid.group_cols]);
    const float code = line.nearest_code(values[row * cols + col] + correction, line.inverse(), top_code);
    matrix.codes[at] = static_cast<uint8_t>(code);
    return values[row * cols + col] - line.value_of(code);
  };
  if (bands_.empty()) {
    return threads.for_each(rows, [&](int64_t row, int /*worker*/) {
      for (int64_t col = 0; col < cols; ++col) round_one(row, col, 0);
    });
  }

  const int64_t lanes = round_up(rows, kLanes);
  Pool pool(*backend_);
  const Tensor sums = pool.add(DType::f32, cols, lanes);  // Of what the later bands have left.
  const Tensor errors = pool.add(DType::f32, kBand, lanes);
  pool.allocate();
  Launcher launch(*backend_);
  std::vector<float> exchanged(errors.count());  // A band's sums, and then its errors.
  for (const Band& band : bands_ | std::views::reverse) {
    backend_->download(sums.slice(band.first, band.size), exchanged.data());
    threads.for_each(lanes / kLanes, [&](int64_t strip, int /*worker*/) {
      const int64_t top = strip * kLanes;
      float own_errors[kBand][kLanes] = {};
      for (int64_t j = band.size; j-- > 0;) {
        float own_sums[kLanes];
        std::copy_n(&exchanged[j * lanes + top], kLanes, own_sums);
        for (int64_t i = j + 1; i < band.size; ++i) {
          const float share = band.square[j * band.size + i];
#pragma GCC unroll 32
          for (int64_t lane = 0; lane < kLanes; ++lane) own_sums[lane] += share * own_errors[i][lane];
        }
        const float norm = norms_[band.first + j];
        const float inverse = 1 / (norm * band.diagonal(j));
        for (int64_t lane = 0; lane < std::min(kLanes, rows - top); ++lane)
          own_errors[j][lane] =
              norm * round_one(top + lane, order_[band.first + j], own_sums[lane] * inverse);
        std::copy_n(own_errors[j], kLanes, &exchanged[j * lanes + top]);
      }
    });
    if (!band.left) break;
    backend_->upload(errors, exchanged.data());
    launch(LinearWeightGrad{band.left, errors.slice(0, band.size), sums.slice(0, band.first)});
  }
}

}  // namespace tonic
