#pragma once

// What the ops' definitions share. An op of ops/forward.h has its run() in forward.h here, and so on.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "ops/op.h"

namespace tonic::ref {

using Values = std::span<double>;
using ConstValues = std::span<const double>;

// A tensor's values in float64. An absent tensor gives an empty matrix.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols) : cols_(cols), values_(rows * cols) {}

  explicit Matrix(const Tensor& tensor) : Matrix(tensor.rows, tensor.cols) {
    convert(tensor.data(), tensor.dtype, values_.data(), DType::f64, tensor.count());
  }

  Values operator[](int64_t row) { return Values(values_).subspan(row * cols_, cols_); }
  ConstValues operator[](int64_t row) const { return ConstValues(values_).subspan(row * cols_, cols_); }
  Values all() { return values_; }
  ConstValues all() const { return values_; }

  void store(const Tensor& tensor) const {
    convert(values_.data(), DType::f64, tensor.data(), tensor.dtype, tensor.count());
  }

 private:
  int64_t cols_;
  std::vector<double> values_;
};

inline double dot(ConstValues a, ConstValues b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// target += factor * source
inline void add_scaled(Values target, ConstValues source, double factor = 1) {
  for (size_t i = 0; i < target.size(); ++i) target[i] += factor * source[i];
}

inline double inverse_rms(ConstValues x, double eps) { return 1 / std::sqrt(dot(x, x) / x.size() + eps); }

inline void subtract_mean(Values x) {
  const double mean = std::reduce(x.begin(), x.end()) / x.size();
  for (double& value : x) value -= mean;
}

// The RMS norm of each run of `x` that is as wide as the gain.
inline void normalise(Values x, ConstValues gain, double eps) {
  for (size_t first = 0; first < x.size(); first += gain.size()) {
    const double factor = inverse_rms(x.subspan(first, gain.size()), eps);
    for (size_t i = 0; i < gain.size(); ++i) x[first + i] *= factor * gain[i];
  }
}

// What a loss multiplies a row's gradient by, on its way back through the temperature.
inline double logit_gradient_scale(const auto& op, int64_t row) {
  return Matrix(op.gradient_scale.slice(op.gradient_scale.rows == 1 ? 0 : row, 1))[0][0] / op.temperature;
}

// What a norm multiplies by, which is all ones without a gain.
inline Matrix gain_of(const Tensor& gain, double offset, int64_t width) {
  Matrix values = gain ? Matrix(gain) : Matrix(1, width);
  for (double& value : values.all()) value += gain ? offset : 1;
  return values;
}

inline Matrix gain_of(const auto& op) { return gain_of(op.gain, op.gain_offset, op.x.cols); }

// A Glu's ups for one row of gate_up or of its gradient, beside the same for `up`.
template <class AnyMatrix>
auto ups_of(AnyMatrix& gate_up, AnyMatrix& up, int64_t row) {
  return up.all().empty() ? gate_up[row].subspan(gate_up[row].size() / 2) : up[row];
}

// Calls visit(part, first column, width, gains) for those of queries (0), keys and values that have norms.
void for_each_qkv_norm(const auto& op, const auto& visit) {
  const Heads& heads = op.heads;
  if (op.q_gain) visit(0, 0, heads.q_width(), gain_of(op.q_gain, op.gain_offset, 0));
  if (op.k_gain) visit(1, heads.q_width(), heads.kv_width(), gain_of(op.k_gain, op.gain_offset, 0));
  if (op.normalises_values)
    visit(2, heads.q_width() + heads.kv_width(), heads.kv_width(), gain_of({}, 0, heads.dim));
}

// A QkvPrepare's input after its norms.
inline Matrix normalised_qkv(const auto& op) {
  Matrix qkv(op.qkv);
  for_each_qkv_norm(op, [&](int /*part*/, int64_t first, int64_t width, const Matrix& gains) {
    for (int64_t t = 0; t < op.qkv.rows; ++t) normalise(qkv[t].subspan(first, width), gains[0], op.eps);
  });
  return qkv;
}

inline double log_sum_exp(ConstValues x) {
  const double largest = std::ranges::max(x);
  double sum = 0;
  for (const double value : x) sum += std::exp(value - largest);
  return largest + std::log(sum);
}

// Turns the gradient of a softmax's output into that of its input, in place.
inline void through_softmax(Values gradient, ConstValues softmax) {
  const double mean = dot(gradient, softmax);
  for (size_t i = 0; i < gradient.size(); ++i) gradient[i] = softmax[i] * (gradient[i] - mean);
}

// Indices from the largest value down, the lowest first among equals.
inline std::vector<int32_t> ranking(ConstValues x) {
  std::vector<int32_t> indices(x.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, [&](int32_t a, int32_t b) { return x[a] > x[b]; });
  return indices;
}

// The expert that a row of a product belongs to, or zero if there are none.
inline int64_t expert_of(const Tensor& offsets, int64_t row) {
  const std::span bounds(offsets.data<int32_t>(), offsets.rows);
  return offsets ? std::ranges::upper_bound(bounds, row) - bounds.begin() - 1 : 0;
}

inline int64_t first_key(int64_t position, int64_t window) {
  return window > 0 ? std::max<int64_t>(position - window + 1, 0) : 0;
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Rotates the start of every head in `heads` by the angles of one row of the rotary table, or back again.
inline void rotate(Values heads, size_t dim, ConstValues angles, double direction) {
  const size_t half = angles.size() / 2;
  for (size_t head = 0; head < heads.size(); head += dim) {
    for (size_t i = 0; i < half; ++i) {
      const double cos = angles[i];
      const double sin = direction * angles[half + i];
      const double low = heads[head + i];
      const double high = heads[head + half + i];
      heads[head + i] = low * cos - high * sin;
      heads[head + half + i] = high * cos + low * sin;
    }
  }
}

// A QkvPrepare's last steps, or their gradient, on each row.
inline void apply_positions(const auto& op, Matrix& qkv, double direction) {
  const Heads& heads = op.heads;
  const Matrix rotary(op.rotary);
  const Matrix scales(op.query_scales);
  for (int64_t t = 0; t < op.positions.rows; ++t) {
    const int32_t position = op.positions.template data<int32_t>()[t];
    rotate(qkv[t].first(heads.q_width() + heads.kv_width()), heads.dim, rotary[position], direction);
    for (double& query : qkv[t].first(op.query_scales ? heads.q_width() : 0)) query *= scales[position][0];
  }
}

// One head's columns of a row that starts with the queries.
template <class Row>
Row query_of(Row row, const Heads& heads, int head) {
  return row.subspan(head * heads.dim, heads.dim);
}

// Calls visit(tile, row, position) for each token that the op's tiles cover.
void for_each_query(const auto& op, const auto& visit) {
  for (const Tile& tile :
       std::span(op.tiles.template data<Tile>(), *op.tile_count.template data<int32_t>())) {
    for (int i = 0; i < tile.rows; ++i) visit(tile, tile.first_row + i, tile.first_position + i);
  }
}

}  // namespace tonic::ref
