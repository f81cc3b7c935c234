#include "backend/ref/definitions.h"
#include "ops/tensor_scale.h"

namespace tonic::ref {
namespace {

Matrix values_to_cast(const Cast& op) {
  if (!op.glu) return Matrix(op.x);
  const Tensor y = Tensor::unplaced(op.x.dtype, op.x.rows, op.width());
  std::vector<std::byte> memory(y.bytes());
  y.storage->address = memory.data();
  op.d_gated ? run(GluGrad{op.d_gated, op.x, y, *op.glu}) : run(Glu{op.x, y, *op.glu});
  return Matrix(y);
}

}  // namespace

void run(const Cast& op) {
  Matrix y = values_to_cast(op);
  double abs_max = 0;
  for (const double value : y.all())
    abs_max = std::max(abs_max, std::isnan(value) ? HUGE_VAL : std::abs(value));
  const float scale = *op.guess.data<float>() = *op.scale.data<float>() =
      tensor_scale(static_cast<float>(abs_max));

  Matrix transposed(op.width(), op.x.rows);
  for (int64_t i = 0; i < op.x.rows; ++i) {
    for (int64_t j = 0; j < op.width(); ++j) transposed[j][i] = y[i][j] /= scale;
  }
  y.store(op.out);
  transposed.store(op.transposed);
}

void run(const Fp8Product& op) {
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
