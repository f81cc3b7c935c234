// The shapes of ops/forward.h.

#include <numeric>

#include "core/sizes.h"
#include "ops/check/shape_checker.h"

namespace tonic {

void ShapeChecker::operator()(const Gather& op) const {
  if (op.out.dtype != DType::i32) activations("out", op.out);
  shape("table", op.table, op.out.dtype, op.table.rows, op.out.cols, /*may_be_packed=*/true);
  column("indices", op.indices, DType::i32, op.out.rows);
}

void ShapeChecker::operator()(const Add& op) const {
  activations("a", op.a);
  like("b", op.b, op.a);
  like("out", op.out, op.a);
}

void ShapeChecker::operator()(const Norm& op) const {
  activations("x", op.x);
  if (op.gain) shape("gain", op.gain, op.x.dtype, 1, op.x.cols);
  if (op.bias) shape("bias", op.bias, op.x.dtype, 1, op.x.cols);
  like("out", op.out, op.x);
}

void ShapeChecker::operator()(const Quantize& op) const {
  activations("x", op.x);
  shape("out", op.out, DType::fp8, op.x.rows, op.x.cols);
  column("scales", op.scales, DType::f32, op.x.rows);
}

void ShapeChecker::operator()(const Linear& op) const {
  activations("out", op.out);
  const Encoding& encoding = op.weight.encoding;
  const int64_t outputs = experts_in(op.offsets) * op.out.cols;
  encoded("x", op.x, op.out.dtype, op.out.rows, op.x.cols);
  encoded("weight", op.weight, op.out.dtype, outputs, op.x.cols, /*may_be_packed=*/true);
  if (op.bias) column("bias", op.bias, op.out.dtype, outputs);
  if (op.any_order && (op.weight.scales || op.bias || op.offsets))
    reject("weight", op.weight, "plain, for any order");
  if (op.x.scales && !encoding.fp8_activations) reject("x", op.x, "plain, for this weight");
  if (encoding == kMxfp4 && op.x.cols % encoding.group_cols != 0) reject("x", op.x, "in whole MXFP4 blocks");
  if (op.x.scales && encoding.is_grouped() && std::gcd(op.out.cols, op.x.cols) % kFp8Block != 0)
    reject("weight", op.weight, "in whole FP8 blocks");
}

void ShapeChecker::operator()(const QkvPrepare& op) const {
  const Tensor& qkv = op.qkv;
  fused("qkv", qkv, op.heads, op.heads.qkv_width());
  rotation(op, qkv);
  shape("out", op.out, qkv.dtype, qkv.rows, op.cache ? op.heads.q_width() : qkv.cols);
  if (op.cache) {
    cache(op);
    column("slots", op.slots, DType::i32, qkv.rows);
  }
}

void ShapeChecker::operator()(const Attention& op) const {
  fused("qkv", op.qkv, op.heads, op.cache ? op.heads.q_width() : op.heads.qkv_width());
  attention(op);
  if (op.sinks) shape("sinks", op.sinks, op.qkv.dtype, 1, op.heads.query);
  if (op.cache) {
    cache(op);
    shape("page_table", op.page_table, DType::i32, op.page_table.rows, op.page_table.cols);
  }
}

void ShapeChecker::operator()(const Glu& op) const {
  activations("out", op.out);
  shape("gate_up", op.gate_up, op.out.dtype, op.out.rows, (op.up ? 1 : 2) * op.out.cols);
  if (op.up) like("up", op.up, op.out);
}

void ShapeChecker::operator()(const Gelu& op) const {
  activations("x", op.x);
  like("out", op.out, op.x);
}

void ShapeChecker::operator()(const CrossEntropy& op) const {
  activations("logits", op.logits);
  const DType wide = wide_type(op.logits.dtype);
  column("targets", op.targets, DType::i32, op.logits.rows);
  column("logprobs", op.logprobs, wide, op.logits.rows);
  if (op.log_sums) like("log_sums", op.log_sums, op.logprobs);
  if (op.gradient_scale) column("gradient_scale", op.gradient_scale, wide, 1);
}

void ShapeChecker::operator()(const AdjustLogits& op) const {
  activations("logits", op.logits);
  records<LogitControls>("controls", op.controls, op.logits.rows);
  records<LogitEdit>("edits", op.edits, op.edits.rows);
  shape("masks", op.masks, DType::i32, op.masks.rows, ceil_div(op.logits.cols, 32));
  shape("out", op.out, wide_type(op.logits.dtype), op.logits.rows, op.logits.cols);
}

void ShapeChecker::operator()(const Sample& op) const {
  activations("logits", op.logits);
  records<SamplingControls>("controls", op.controls, op.logits.rows);
  column("tokens", op.tokens, DType::i32, op.logits.rows);
}

void ShapeChecker::operator()(const TopTokens& op) const {
  activations("logits", op.logits);
  const DType wide = wide_type(op.logits.dtype);
  column("log_sums", op.log_sums, wide, op.logits.rows);
  records<SamplingControls>("controls", op.controls, op.logits.rows);
  shape("tokens", op.tokens, DType::i32, op.logits.rows, SamplingControls::kMaxTopTokens);
  shape("logprobs", op.logprobs, wide, op.logits.rows, SamplingControls::kMaxTopTokens);
}

}  // namespace tonic
