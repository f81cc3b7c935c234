// The shapes of ops/library.h.

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "ops/check/shape_checker.h"

namespace tonic {

void ShapeChecker::operator()(const Relayout& op) const {
  const auto span = [&](const Relayout::Sizes& strides) {
    return std::inner_product(op.extents.begin(), op.extents.end(), strides.begin(), int64_t{1}, std::plus{},
                              [](int64_t extent, int64_t stride) { return (extent - 1) * stride; });
  };
  shape("source", op.source, op.source.dtype, 1, span(op.source_strides));
  shape("target", op.target, op.source.dtype, 1, span(op.target_strides));
}

void ShapeChecker::operator()(const Softmax& op) const {
  activations("x", op.x);
  like("out", op.out, op.x);
}

void ShapeChecker::operator()(const SoftmaxGrad& op) const {
  (*this)(Softmax{op.d_out, op.out});
  like("d_x", op.d_x, op.out);
}

void ShapeChecker::operator()(const Rope& op) const {
  activations("out", op.out);
  shape("cos", op.cos, wide_type(op.out.dtype), op.cos.rows, op.cos.cols);
  like("sin", op.sin, op.cos);
  const int64_t dim = 2 * op.cos.cols;
  if (op.out.cols % dim != 0) reject("out", op.out, "whole heads, each twice as wide as cos");
  laid_out("x", op.x, op.x_layout, op.out.dtype, op.out.rows, op.out.cols, dim);
  if (op.positions) column("positions", op.positions, DType::i32, op.out.rows);
}

void ShapeChecker::operator()(const Attend& op) const {
  groups(op.heads);
  activations("q", op.q);
  const DType dtype = op.q.dtype;
  const int64_t keys = op.starts ? op.queries() : op.keys();
  shape("out", op.out, dtype, op.queries(), op.heads.q_width());
  laid_out("q", op.q, op.q_layout, dtype, op.queries(), op.heads.q_width(), op.heads.dim);
  laid_out("k", op.k, op.k_layout, dtype, keys, op.heads.kv_width(), op.heads.dim);
  laid_out("v", op.v, op.v_layout, dtype, keys, op.heads.kv_width(), op.heads.dim);
  shape("log_sums", op.log_sums, wide_type(dtype), op.queries(), op.heads.query);
  if (op.key_mask) column("key_mask", op.key_mask, DType::u8, keys);
  if (op.sinks) shape("sinks", op.sinks, op.q.dtype, 1, op.heads.query);
  if (op.starts) column("starts", op.starts, DType::i32, op.sequences + 1);
  require(op.sequences > 0 && (op.starts || std::gcd(op.queries(), keys) % op.sequences == 0),
          "{}: {} queries and {} keys do not make {} sequences", op_name_, op.queries(), keys, op.sequences);
  require(std::max(op.queries(), keys) < 1 << 29, "{}: {} queries and {} keys are past the limit of 2^29",
          op_name_, op.queries(), keys);
}

void ShapeChecker::operator()(const AttendGrad& op) const {
  (*this)(op.forward);
  like("d_out", op.d_out, op.forward.out);
  like("d_q", op.d_q, op.forward.out);
  shape("d_k", op.d_k, op.d_q.dtype, op.forward.keys(), op.forward.heads.kv_width());
  like("d_v", op.d_v, op.d_k);
}

void ShapeChecker::laid_out(Name name, const Tensor& tensor, const HeadLayout& layout, DType dtype,
                            int64_t rows, int64_t width, int64_t dim) const {
  if (!layout) return shape(name, tensor, dtype, rows, width);
  if (rows % layout.length != 0) reject(name, tensor, "whole sequences");
  shape(name, tensor, dtype, 1, layout.offset(rows - 1, width / dim - 1) + dim);
}

}  // namespace tonic
