#pragma once

#include "backend/ref/definitions.h"
#include "ops/tensor_scale.h"

namespace tonic::ref {

inline void run(const Cast& op) {
  Matrix y(op.x);
  double abs_max = 0;
  for (const double value : y.all())
    abs_max = std::max(abs_max, std::isnan(value) ? HUGE_VAL : std::abs(value));
  const float scale = *op.guess.data<float>() = *op.scale.data<float>() =
      tensor_scale(static_cast<float>(abs_max));

  Matrix transposed(op.x.cols, op.x.rows);
  for (int64_t i = 0; i < op.x.rows; ++i) {
    for (int64_t j = 0; j < op.x.cols; ++j) transposed[j][i] = y[i][j] /= scale;
  }
  y.store(op.out);
  transposed.store(op.transposed);
}

inline void run(const Fp8Gemm& op) {
  const Matrix a(op.a);
  const Matrix b(op.b);
  const Matrix bias(op.bias);
  const double scale = double{*op.a_scale.data<float>()} * *op.b_scale.data<float>();
  Matrix out = op.addend ? Matrix(op.addend) : Matrix(op.out.rows, op.out.cols);
  for (int64_t i = 0; i < op.out.rows; ++i) {
    for (int64_t j = 0; j < op.out.cols; ++j)
      out[i][j] += dot(a[i], b[j]) * scale + (op.bias ? bias[j][0] : 0);
  }
  out.store(op.out);
}

}  // namespace tonic::ref
