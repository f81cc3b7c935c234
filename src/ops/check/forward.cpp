// The shapes of ops/forward.h and ops/projection.h.

#include "core/mxfp4.h"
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
  if (op.add_after) like("add_after", op.add_after, op.x);
  if (op.add_after && op.add_before) reject("add_after", op.add_after, "absent beside add_before");
  if (op.add_before || op.sum) {
    like("add_before", op.add_before, op.x);
    like("sum", op.sum, op.x);
  }
}

void ShapeChecker::operator()(const Quantize& op) const {
  activations("x", op.x);
  shape("out", op.out, DType::fp8, op.x.rows, op.x.cols);
  column("scales", op.scales, DType::f32, op.x.rows);
}

void ShapeChecker::operator()(const Linear& op) const {
  const Tensor& result = op.result();
  activations(op.gated ? "gated" : "out", result);
  if (op.out) shape("out", op.out, result.dtype, result.rows, op.outputs());
  const int64_t outputs = experts_in(op.offsets) * op.outputs();
  shape("x", op.x, op.x_scales ? DType::fp8 : result.dtype, result.rows, op.x.cols);
  if (op.any_order && (op.weight_scales || op.bias || op.offsets))
    reject("weight", op.weight, "plain, for any order");
  if (op.x_scales) column("x_scales", op.x_scales, DType::f32, result.rows);
  if (op.bias) column("bias", op.bias, result.dtype, outputs);
  if (op.weight_exponents) {
    if (!op.offsets || op.x_scales || op.x.cols % kMxBlock != 0)
      reject("x", op.x, "routed, in whole MXFP4 blocks");
    shape("weight", op.weight, DType::u8, outputs, op.x.cols / 2, /*may_be_packed=*/true);
    shape("weight_exponents", op.weight_exponents, DType::u8, outputs, op.x.cols / kMxBlock,
          /*may_be_packed=*/true);
  } else if (op.x_scales || op.weight_scales) {
    shape("weight", op.weight, DType::fp8, outputs, op.x.cols, /*may_be_packed=*/true);
    column("weight_scales", op.weight_scales, DType::f32, outputs);
  } else {
    shape("weight", op.weight, result.dtype, outputs, op.x.cols, /*may_be_packed=*/true);
  }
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

void ShapeChecker::operator()(const Projection& op) const {
  op.for_each_part(*this);
  const auto feeds = [&](const Tensor& output, Name name, const Tensor& input) {
    if (output && input && (input.storage != output.storage || input.offset != output.offset))
      reject(name, input, "the output of the part before");
  };
  feeds(op.norm.out, "x", op.quantize.out ? op.quantize.x : op.linear.x);
  feeds(op.quantize.out, "x", op.linear.x);
  feeds(op.quantize.scales, "x_scales", op.linear.x_scales);
  feeds(op.linear.out, "qkv", op.rotation.qkv);
  if (op.linear.offsets) reject("offsets", op.linear.offsets, "absent");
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
