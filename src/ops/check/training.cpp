// The shapes of ops/training.h and ops/fp8_training.h.

#include "core/error.h"
#include "ops/check/shape_checker.h"

namespace tonic {

void ShapeChecker::operator()(const GatherGrad& op) const {
  activations("d_out", op.d_out);
  column("indices", op.indices, DType::i32, op.d_out.rows);
  like("order", op.order, op.indices);
  shape("d_table", op.d_table, wide_type(op.d_out.dtype), op.d_table.rows, op.d_out.cols);
}

void ShapeChecker::operator()(const NormGrad& op) const {
  activations("x", op.x);
  like("d_out", op.d_out, op.x);
  like("d_x", op.d_x, op.x);
  if (op.addend) like("addend", op.addend, op.x);
  if (op.gain || op.d_gain) {
    shape("gain", op.gain, op.x.dtype, 1, op.x.cols);
    gradient("d_gain", op.d_gain, op.gain);
  }
  if (op.d_bias) shape("d_bias", op.d_bias, wide_type(op.x.dtype), 1, op.x.cols);
}

void ShapeChecker::operator()(const LinearInputGrad& op) const {
  activations("d_out", op.d_out);
  shape("weight", op.weight, op.d_out.dtype, experts_in(op.offsets) * op.d_out.cols, op.weight.cols);
  shape("d_x", op.d_x, op.d_out.dtype, op.d_out.rows, op.weight.cols);
  if (op.addend) like("addend", op.addend, op.d_x);
}

void ShapeChecker::operator()(const LinearWeightGrad& op) const {
  activations("d_out", op.d_out);
  shape("x", op.x, op.d_out.dtype, op.d_out.rows, op.x.cols);
  const bool is_narrow = op.d_weight.dtype == op.x.dtype && !op.offsets;
  shape("d_weight", op.d_weight, is_narrow ? op.x.dtype : wide_type(op.x.dtype),
        experts_in(op.offsets) * op.d_out.cols, op.x.cols);
}

void ShapeChecker::operator()(const BiasGrad& op) const {
  activations("d_out", op.d_out);
  const int64_t count = experts_in(op.offsets) * op.d_out.cols;
  const bool is_row = op.d_bias.rows == 1;
  shape("d_bias", op.d_bias, wide_type(op.d_out.dtype), is_row ? 1 : count, is_row ? count : 1);
}

void ShapeChecker::operator()(const QkvPrepareGrad& op) const {
  fused("d_out", op.d_out, op.heads, op.heads.qkv_width());
  like("d_qkv", op.d_qkv, op.d_out);
  rotation(op, op.d_out);
  if (op.q_gain || op.clip != kNoLimit) like("qkv", op.qkv, op.d_out);
  if (op.q_gain) {
    gradient("d_q_gain", op.d_q_gain, op.q_gain);
    gradient("d_k_gain", op.d_k_gain, op.k_gain);
  }
}

void ShapeChecker::operator()(const AttentionGrad& op) const {
  fused("qkv", op.qkv, op.heads, op.heads.qkv_width());
  attention(op);
  if (!op.log_sums) reject("log_sums", op.log_sums, "present");
  like("d_out", op.d_out, op.out);
  like("d_qkv", op.d_qkv, op.qkv);
}

void ShapeChecker::operator()(const SinkGrad& op) const {
  activations("out", op.out);
  like("d_out", op.d_out, op.out);
  shape("sinks", op.sinks, op.out.dtype, 1, op.sinks.cols);
  shape("log_sums", op.log_sums, wide_type(op.out.dtype), op.out.rows, op.sinks.cols);
  gradient("d_sinks", op.d_sinks, op.sinks);
}

void ShapeChecker::operator()(const GeluGrad& op) const {
  (*this)(Gelu{op.x, op.d_out});
  like("d_x", op.d_x, op.x);
}

void ShapeChecker::operator()(const GluGrad& op) const {
  (*this)(Glu{op.gate_up, op.d_out, op.shape, op.up});
  shape("d_gate_up", op.d_gate_up, op.d_out.dtype, op.d_out.rows, (op.d_up ? 1 : 2) * op.d_out.cols);
  if (op.d_up) like("d_up", op.d_up, op.d_out);
}

void ShapeChecker::operator()(const Convert& op) const {
  state("x", op.x);
  state("out", op.out);
  shape("out", op.out, op.out.dtype, op.x.rows, op.x.cols);
}

void ShapeChecker::operator()(const GradientNorm& op) const {
  state("x", op.x);
  column("out", op.out, wide_type(op.x.dtype), 1);
}

void ShapeChecker::operator()(const AdamW& op) const {
  descent(op);
  like("gradient", op.gradient, op.master);
  like("first", op.first, op.master);
  like("second", op.second, op.master);
}

void ShapeChecker::operator()(const MuonDirection& op) const {
  optimizer(op, "gradient", op.gradient);
  like("momentum", op.momentum, op.gradient);
  direction(op.direction, op.gradient);
}

void ShapeChecker::operator()(const Orthogonalise& op) const {
  state("x", op.x);
  if (op.matrices < 1 || op.x.rows % op.matrices != 0)
    reject("x", op.x, fmt::format("{} matrices of equal height", op.matrices));
}

void ShapeChecker::operator()(const MuonUpdate& op) const {
  descent(op);
  direction(op.direction, op.master);
}

void ShapeChecker::operator()(const Cast& op) const {
  activations("x", op.x);
  if (op.x.rows % kFp8Side != 0 || op.x.cols % kFp8Side != 0)
    reject("x", op.x, fmt::format("made of squares of side {}", kFp8Side));
  if (op.out || !op.transposed) shape("out", op.out, DType::fp8, op.x.rows, op.x.cols);
  if (op.transposed) shape("transposed", op.transposed, DType::fp8, op.x.cols, op.x.rows);
  column("scale", op.scale, DType::f32, 1);
  like("guess", op.guess, op.scale);
}

void ShapeChecker::operator()(const Fp8Gemm& op) const {
  activations("out", op.out);
  shape("a", op.a, DType::fp8, op.out.rows, op.a.cols);
  shape("b", op.b, DType::fp8, op.out.cols, op.a.cols);
  column("a_scale", op.a_scale, DType::f32, 1);
  like("b_scale", op.b_scale, op.a_scale);
  if (op.bias) column("bias", op.bias, op.out.dtype, op.out.cols);
  if (op.addend) like("addend", op.addend, op.out);
}

void ShapeChecker::state(Name name, const Tensor& tensor) const {
  shape(name, tensor, tensor.dtype == DType::bf16 ? DType::bf16 : wide_type(tensor.dtype), tensor.rows,
        tensor.cols);
}

void ShapeChecker::direction(const Tensor& tensor, const Tensor& its_state) const {
  const DType dtype = tensor.dtype == DType::bf16 ? DType::bf16 : its_state.dtype;
  shape("direction", tensor, dtype, its_state.rows, its_state.cols);
}

}  // namespace tonic
