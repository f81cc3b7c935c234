#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "ops/op.h"

namespace tonic::ref {

void run(const Gather& op);
void run(const Add& op);
void run(const Norm& op);
void run(const Quantize& op);
void run(const Linear& op);
void run(const QkvPrepare& op);
void run(const Attention& op);
void run(const Glu& op);
void run(const CrossEntropy& op);
void run(const Sample& op);
void run(const TopTokens& op);
void run(const GatherGrad& op);
void run(const NormGrad& op);
void run(const LinearInputGrad& op);
void run(const LinearWeightGrad& op);
void run(const QkvPrepareGrad& op);
void run(const AttentionGrad& op);
void run(const GluGrad& op);
void run(const GradientNorm& op);
void run(const AdamW& op);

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

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Rotates every head in `heads` by the angles of one row of the rotary table, or back again.
inline void rotate(Values heads, ConstValues angles, double direction) {
  const size_t half = angles.size() / 2;
  for (size_t head = 0; head < heads.size(); head += angles.size()) {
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
