// The shapes of ops/routing.h.

#include <algorithm>

#include "ops/check/shape_checker.h"

namespace tonic {

void ShapeChecker::operator()(const Route& op) const {
  activations("logits", op.logits);
  shape("experts", op.experts, DType::i32, op.logits.rows, std::min(op.experts.cols, op.logits.cols));
  shape("weights", op.weights, wide_type(op.logits.dtype), op.logits.rows, op.experts.cols);
}

void ShapeChecker::operator()(const SortRoutes& op) const {
  shape("experts", op.experts, DType::i32, op.experts.rows, op.experts.cols);
  like("places", op.places, op.experts);
  column("offsets", op.offsets, DType::i32, op.offsets.rows);
}

void ShapeChecker::operator()(const Dispatch& op) const {
  activations("x", op.x);
  routes("out", op.out, op.places, op.x);
}

void ShapeChecker::operator()(const Combine& op) const {
  activations("out", op.out);
  routes("routes", op.routes, op.places, op.out);
  if (op.weights) shape("weights", op.weights, wide_type(op.out.dtype), op.places.rows, op.places.cols);
}

void ShapeChecker::operator()(const CombineGrad& op) const {
  (*this)(Combine{op.routes, op.places, op.weights, op.d_out});
  like("d_routes", op.d_routes, op.routes);
  like("d_weights", op.d_weights, op.weights);
}

void ShapeChecker::operator()(const RouteGrad& op) const {
  (*this)(Route{op.logits, op.experts, op.weights});
  like("d_weights", op.d_weights, op.weights);
  like("d_logits", op.d_logits, op.logits);
}

void ShapeChecker::operator()(const CountRoutes& op) const {
  shape("experts", op.experts, DType::i32, op.experts.rows, op.experts.cols);
  column("targets", op.targets, DType::i32, op.experts.rows);
  shape("counts", op.counts, DType::i32, 1, op.counts.cols);
  if (op.earlier) like("earlier", op.earlier, op.counts);
}

void ShapeChecker::operator()(const BalanceGrad& op) const {
  activations("logits", op.logits);
  shape("counts", op.counts, DType::i32, 1, op.logits.cols);
  column("targets", op.targets, DType::i32, op.logits.rows);
  column("scale", op.scale, wide_type(op.logits.dtype), 1);
  like("d_logits", op.d_logits, op.logits);
}

void ShapeChecker::routes(Name name, const Tensor& tensor, const Tensor& places, const Tensor& tokens) const {
  shape("places", places, DType::i32, tokens.rows, places.cols);
  shape(name, tensor, tokens.dtype, places.count(), tokens.cols);
}

}  // namespace tonic
