// The shapes that each op accepts. Kernels rely on these checks, and repeat none of them.

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/integer_codes.h"
#include "core/sizes.h"
#include "ops/communicator.h"
#include "ops/op.h"

namespace tonic {
namespace {

// Each overload of operator() states one op's shapes in terms of its first operand.
class ShapeChecker {
 public:
  explicit ShapeChecker(std::string_view op_name) : op_name_(op_name) {}

  void operator()(const FusedOp auto& /*op*/) const {}  // Its parts have passed.

  // ops/forward.h

  void operator()(const Gather& op) const {
    if (op.out.dtype != DType::i32) activations("out", op.out);
    const bool is_whole = op.table.scales && !op.indices;
    if (op.table.encoding.codes == Encoding::Codes::fp8)
      reject("table", op.table, "plain, or in integers or MXFP4");
    encoded("table", op.table, op.out.dtype, is_whole ? op.out.rows : op.table.rows, op.out.cols,
            /*may_be_packed=*/true);
    if (!is_whole) column("indices", op.indices, DType::i32, op.out.rows);
    if (op.copies) shape("copies", op.copies, DType::i32, op.table.rows, op.copies.cols);
  }

  void operator()(const GatherColumns& op) const {
    activations("x", op.x);
    column("columns", op.columns, DType::i32, op.out.cols);
    shape("out", op.out, op.x.dtype, op.x.rows, op.out.cols);
  }

  void operator()(const Add& op) const {
    activations("a", op.a);
    like("b", op.b, op.a);
    like("out", op.out, op.a);
  }

  void operator()(const Scale& op) const {
    activations("x", op.x);
    like("out", op.out, op.x);
    if (op.weights) column("weights", op.weights, op.x.dtype, experts_in(op.offsets));
    if (op.gates) factors("gates", op.gates, op.x);
  }

  void operator()(const Splice& op) const {
    activations("out", op.out);
    const auto source = [&](Name name, const Tensor& x, const Splice::Columns& of) {
      shape(name, x, op.out.dtype, op.out.rows, x.cols);
      if (of.from + (of.runs - 1) * of.from_stride + of.width > x.cols ||
          of.to + (of.runs - 1) * of.to_stride + of.width > op.out.cols)
        reject(name, x, "as wide as its columns, as must `out`");
    };
    source("a", op.a, op.of_a);
    if (op.b) source("b", op.b, op.of_b);
  }

  void operator()(const Norm& op) const {
    activations("x", op.x);
    if (op.gain) shape("gain", op.gain, op.x.dtype, 1, op.x.cols);
    if (op.bias) shape("bias", op.bias, op.x.dtype, 1, op.x.cols);
    like("out", op.out, op.x);
  }

  void operator()(const Quantize& op) const {
    activations("x", op.x);
    shape("out", op.out, DType::fp8, op.x.rows, op.x.cols);
    column("scales", op.scales, DType::f32, op.x.rows);
  }

  void operator()(const Linear& op) const {
    activations("out", op.out);
    const Encoding& encoding = op.weight.encoding;
    const int64_t outputs = experts_in(op.offsets) * op.out.cols;
    encoded("x", op.x, op.out.dtype, op.out.rows, op.x.cols);
    encoded("weight", op.weight, op.out.dtype, outputs, op.x.cols, /*may_be_packed=*/true);
    if (op.bias) column("bias", op.bias, op.out.dtype, outputs);
    if (op.any_order && (op.weight.scales || op.bias || op.offsets))
      reject("weight", op.weight, "plain, for any order");
    if (op.x.scales && !encoding.fp8_activations) reject("x", op.x, "plain, for this weight");
    if (encoding == kMxfp4 && op.x.cols % encoding.group_cols != 0)
      reject("x", op.x, "in whole MXFP4 blocks");
    if (op.x.scales && encoding.is_grouped() && std::gcd(op.out.cols, op.x.cols) % kFp8Block != 0)
      reject("weight", op.weight, "in whole FP8 blocks");
  }

  void operator()(const QkvPrepare& op) const {
    const Tensor& qkv = op.qkv;
    fused("qkv", qkv, op.heads, op.heads.qkv_width());
    rotation(op, qkv);
    shape("out", op.out, qkv.dtype, qkv.rows, op.cache ? op.heads.q_width() : qkv.cols);
    if (op.cache) {
      cache(op);
      column("slots", op.slots, DType::i32, qkv.rows);
    }
  }

  void operator()(const Attention& op) const {
    fused("qkv", op.qkv, op.heads, op.cache ? op.heads.q_width() : op.heads.qkv_width());
    attention(op);
    if (op.sinks) shape("sinks", op.sinks, op.qkv.dtype, 1, op.heads.query);
    if (op.cache) {
      cache(op);
      shape("page_table", op.page_table, DType::i32, op.page_table.rows, op.page_table.cols);
    }
  }

  void operator()(const Glu& op) const {
    activations("out", op.out);
    shape("gate_up", op.gate_up, op.out.dtype, op.out.rows, (op.up ? 1 : 2) * op.out.cols);
    if (op.up) like("up", op.up, op.out);
    require(op.shape.cubic == 0 || (op.shape.limit == kNoLimit && op.shape.shift == 0),
            "{}: a gate with a cubic term has no limit or shift", op_name_);
  }

  void operator()(const Gelu& op) const {
    activations("x", op.x);
    like("out", op.out, op.x);
  }

  void operator()(const SoftCap& op) const { (*this)(Gelu{op.x, op.out}); }

  void operator()(const CrossEntropy& op) const {
    activations("logits", op.logits);
    const DType wide = wide_type(op.logits.dtype);
    column("targets", op.targets, DType::i32, op.logits.rows);
    column("logprobs", op.logprobs, wide, op.logits.rows);
    if (op.log_sums) like("log_sums", op.log_sums, op.logprobs);
    gradient_scale(op.gradient_scale, op.logprobs);
  }

  void operator()(const AdjustLogits& op) const {
    activations("logits", op.logits);
    records<LogitControls>("controls", op.controls, op.logits.rows);
    records<LogitEdit>("edits", op.edits, op.edits.rows);
    shape("masks", op.masks, DType::i32, op.masks.rows, ceil_div(op.logits.cols, 32));
    shape("out", op.out, wide_type(op.logits.dtype), op.logits.rows, op.logits.cols);
  }

  void operator()(const Sample& op) const {
    activations("logits", op.logits);
    records<SamplingControls>("controls", op.controls, op.logits.rows);
    column("tokens", op.tokens, DType::i32, op.logits.rows);
  }

  void operator()(const TopTokens& op) const {
    activations("logits", op.logits);
    const DType wide = wide_type(op.logits.dtype);
    column("log_sums", op.log_sums, wide, op.logits.rows);
    records<SamplingControls>("controls", op.controls, op.logits.rows);
    shape("tokens", op.tokens, DType::i32, op.logits.rows, SamplingControls::kMaxTopTokens);
    shape("logprobs", op.logprobs, wide, op.logits.rows, SamplingControls::kMaxTopTokens);
  }

  // ops/delta_net.h

  void operator()(const DeltaNet& op) const {
    delta_net(op, op.out);
    if (!op.states) return;
    shape("states", op.states, wide_type(op.out.dtype), op.states.rows, op.heads.state_elements());
    shape("histories", op.histories, op.out.dtype, op.states.rows, op.heads.history_elements());
  }

  void operator()(const DeltaNetGrad& op) const {
    delta_net(op.forward, op.d_out);
    like("d_projected", op.d_projected, op.forward.projected);
    like("d_gates", op.d_gates, op.forward.gates);
    gradient("d_filter", op.d_filter, op.forward.filter);
    gradient("d_log_rates", op.d_log_rates, op.forward.log_rates);
    gradient("d_step_biases", op.d_step_biases, op.forward.step_biases);
    gradient("d_gain", op.d_gain, op.forward.gain);
  }

  // ops/collective.h

  void operator()(const Collective& op) const {
    like("whole", op.whole, op.whole);
    if (op.kind == Collective::Kind::all_reduce) return;
    const int rank = op.ranks->rank();
    const int size = op.ranks->size();
    if (op.kind == Collective::Kind::all_to_all) {
      shape("whole", op.whole, op.whole.dtype, size, op.whole.cols);
      like("part", op.part, op.whole);
      return;
    }
    if (std::ssize(op.bounds) != size + 1 || op.bounds.front() != 0 || op.bounds.back() != op.whole.rows ||
        !std::ranges::is_sorted(op.bounds))
      reject("whole", op.whole, "divided among the ranks by the bounds");
    const int64_t rows = op.bounds[rank + 1] - op.bounds[rank];
    if (rows > 0 || op.part) shape("part", op.part, op.whole.dtype, rows, op.whole.cols);
  }

  void operator()(const Clear& op) const { like("x", op.x, op.x); }

  // ops/routing.h

  void operator()(const Route& op) const {
    activations("logits", op.logits);
    shape("experts", op.experts, DType::i32, op.logits.rows, std::min(op.experts.cols, op.logits.cols));
    shape("weights", op.weights, wide_type(op.logits.dtype), op.logits.rows, op.experts.cols);
  }

  void operator()(const SortRoutes& op) const {
    shape("experts", op.experts, DType::i32, op.experts.rows, op.experts.cols);
    like("places", op.places, op.experts);
    column("offsets", op.offsets, DType::i32, op.offsets.rows);
  }

  void operator()(const Dispatch& op) const {
    activations("x", op.x);
    shape("places", op.places, DType::i32, op.x.rows, op.places.cols);
    shape("out", op.out, op.x.dtype, op.places.count(), op.x.cols);
  }

  void operator()(const Combine& op) const {
    activations("out", op.out);
    shape("places", op.places, DType::i32, op.out.rows, op.places.cols);
    shape("routes", op.routes, op.out.dtype, op.weights ? op.places.count() : op.routes.rows, op.out.cols);
    if (op.weights) shape("weights", op.weights, wide_type(op.out.dtype), op.places.rows, op.places.cols);
  }

  void operator()(const CombineGrad& op) const {
    (*this)(Combine{op.routes, op.places, op.weights, op.d_out});
    like("d_routes", op.d_routes, op.routes);
    like("d_weights", op.d_weights, op.weights);
  }

  void operator()(const RouteGrad& op) const {
    (*this)(Route{op.logits, op.experts, op.weights});
    like("d_weights", op.d_weights, op.weights);
    like("d_logits", op.d_logits, op.logits);
  }

  void operator()(const CountRoutes& op) const {
    shape("experts", op.experts, DType::i32, op.experts.rows, op.experts.cols);
    column("targets", op.targets, DType::i32, op.experts.rows);
    shape("counts", op.counts, DType::i32, 1, op.counts.cols);
    if (op.earlier) like("earlier", op.earlier, op.counts);
  }

  void operator()(const BalanceGrad& op) const {
    activations("logits", op.logits);
    shape("counts", op.counts, DType::i32, 1, op.logits.cols);
    column("targets", op.targets, DType::i32, op.logits.rows);
    column("scale", op.scale, wide_type(op.logits.dtype), 1);
    like("d_logits", op.d_logits, op.logits);
  }

  // ops/training.h and ops/fp8_training.h

  void operator()(const GatherGrad& op) const {
    activations("d_out", op.d_out);
    column("indices", op.indices, DType::i32, op.d_out.rows);
    like("order", op.order, op.indices);
    shape("d_table", op.d_table, wide_type(op.d_out.dtype), op.d_table.rows, op.d_out.cols);
  }

  void operator()(const NormGrad& op) const {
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

  void operator()(const LinearInputGrad& op) const {
    activations("d_out", op.d_out);
    shape("weight", op.weight, op.d_out.dtype, experts_in(op.offsets) * op.d_out.cols, op.weight.cols);
    shape("d_x", op.d_x, op.d_out.dtype, op.d_out.rows, op.weight.cols);
    if (op.addend) like("addend", op.addend, op.d_x);
  }

  void operator()(const LinearWeightGrad& op) const {
    activations("d_out", op.d_out);
    shape("x", op.x, op.d_out.dtype, op.d_out.rows, op.x.cols);
    const bool is_narrow = op.d_weight.dtype == op.x.dtype && !op.offsets;
    shape("d_weight", op.d_weight, is_narrow ? op.x.dtype : wide_type(op.x.dtype),
          experts_in(op.offsets) * op.d_out.cols, op.x.cols);
  }

  void operator()(const BiasGrad& op) const {
    activations("d_out", op.d_out);
    const int64_t count = experts_in(op.offsets) * op.d_out.cols;
    const bool is_row = op.d_bias.rows == 1;
    shape("d_bias", op.d_bias, wide_type(op.d_out.dtype), is_row ? 1 : count, is_row ? count : 1);
  }

  void operator()(const QkvPrepareGrad& op) const {
    fused("d_out", op.d_out, op.heads, op.heads.qkv_width());
    like("d_qkv", op.d_qkv, op.d_out);
    rotation(op, op.d_out);
    if (op.q_gain || op.clip != kNoLimit) like("qkv", op.qkv, op.d_out);
    if (op.q_gain) {
      gradient("d_q_gain", op.d_q_gain, op.q_gain);
      if (op.k_gain) gradient("d_k_gain", op.d_k_gain, op.k_gain);
    }
  }

  void operator()(const AttentionGrad& op) const {
    fused("qkv", op.qkv, op.heads, op.heads.qkv_width());
    attention(op);
    if (!op.log_sums) reject("log_sums", op.log_sums, "present");
    like("d_out", op.d_out, op.out);
    like("d_qkv", op.d_qkv, op.qkv);
  }

  void operator()(const SinkGrad& op) const {
    activations("out", op.out);
    like("d_out", op.d_out, op.out);
    shape("sinks", op.sinks, op.out.dtype, 1, op.sinks.cols);
    shape("log_sums", op.log_sums, wide_type(op.out.dtype), op.out.rows, op.sinks.cols);
    gradient("d_sinks", op.d_sinks, op.sinks);
  }

  void operator()(const GeluGrad& op) const {
    (*this)(Gelu{op.x, op.d_out});
    like("d_x", op.d_x, op.x);
  }

  void operator()(const ScaleGrad& op) const {
    (*this)(Scale{.x = op.x, .out = op.d_out});
    factors("d_factors", op.d_factors, op.x);
    if (op.gates) like("gates", op.gates, op.d_factors);
  }

  void operator()(const SoftCapGrad& op) const { (*this)(GeluGrad{op.d_out, op.x, op.d_x}); }

  void operator()(const GluGrad& op) const {
    (*this)(Glu{op.gate_up, op.d_out, op.shape, op.up});
    shape("d_gate_up", op.d_gate_up, op.d_out.dtype, op.d_out.rows, (op.d_up ? 1 : 2) * op.d_out.cols);
    if (op.d_up) like("d_up", op.d_up, op.d_out);
  }

  void operator()(const Divergence& op) const {
    activations("logits", op.logits);
    shape("teacher_logits", op.teacher_logits, op.logits.dtype, op.logits.rows,
          std::max(op.logits.cols, op.teacher_logits.cols));
    column("targets", op.targets, DType::i32, op.logits.rows);
    column("scores", op.scores, wide_type(op.logits.dtype), op.logits.rows);
    like("log_sums", op.log_sums, op.scores);
    like("teacher_log_sums", op.teacher_log_sums, op.scores);
    gradient_scale(op.gradient_scale, op.scores);
  }

  void operator()(const Convert& op) const {
    state("x", op.x);
    state("out", op.out);
    shape("out", op.out, op.out.dtype, op.x.rows, op.x.cols);
  }

  void operator()(const GradientNorm& op) const {
    state("x", op.x);
    column("out", op.out, wide_type(op.x.dtype), 1);
  }

  void operator()(const AdamW& op) const {
    descent(op);
    like("gradient", op.gradient, op.master);
    like("first", op.first, op.master);
    like("second", op.second, op.master);
  }

  void operator()(const MuonDirection& op) const {
    optimizer(op, "gradient", op.gradient);
    like("momentum", op.momentum, op.gradient);
    direction(op.direction, op.gradient);
  }

  void operator()(const Orthogonalise& op) const {
    state("x", op.x);
    if (op.matrices < 1 || op.x.rows % op.matrices != 0)
      reject("x", op.x, fmt::format("{} matrices of equal height", op.matrices));
  }

  void operator()(const MuonUpdate& op) const {
    descent(op);
    direction(op.direction, op.master);
  }

  void operator()(const Cast& op) const {
    activations("x", op.x);
    if (op.x.rows % kFp8Side != 0 || op.x.cols % kFp8Side != 0)
      reject("x", op.x, fmt::format("made of squares of side {}", kFp8Side));
    if (op.out || !op.transposed) shape("out", op.out, DType::fp8, op.x.rows, op.x.cols);
    if (op.transposed) shape("transposed", op.transposed, DType::fp8, op.x.cols, op.x.rows);
    column("scale", op.scale, DType::f32, 1);
    like("guess", op.guess, op.scale);
  }

  void operator()(const Fp8Gemm& op) const {
    activations("out", op.out);
    shape("a", op.a, DType::fp8, op.out.rows, op.a.cols);
    shape("b", op.b, DType::fp8, op.out.cols, op.a.cols);
    column("a_scale", op.a_scale, DType::f32, 1);
    like("b_scale", op.b_scale, op.a_scale);
    if (op.bias) column("bias", op.bias, op.out.dtype, op.out.cols);
    if (op.addend) like("addend", op.addend, op.out);
  }

  // ops/library.h

  void operator()(const Relayout& op) const {
    const auto span = [&](const Relayout::Sizes& strides) {
      return std::inner_product(op.extents.begin(), op.extents.end(), strides.begin(), int64_t{1},
                                std::plus{},
                                [](int64_t extent, int64_t stride) { return (extent - 1) * stride; });
    };
    shape("source", op.source, op.source.dtype, 1, span(op.source_strides));
    shape("target", op.target, op.source.dtype, 1, span(op.target_strides));
  }

  void operator()(const Softmax& op) const {
    activations("x", op.x);
    like("out", op.out, op.x);
  }

  void operator()(const SoftmaxGrad& op) const {
    (*this)(Softmax{op.d_out, op.out});
    like("d_x", op.d_x, op.out);
  }

  void operator()(const Rope& op) const {
    activations("out", op.out);
    shape("cos", op.cos, wide_type(op.out.dtype), op.cos.rows, op.cos.cols);
    like("sin", op.sin, op.cos);
    const int64_t dim = 2 * op.cos.cols;
    if (op.out.cols % dim != 0) reject("out", op.out, "whole heads, each twice as wide as cos");
    laid_out("x", op.x, op.x_layout, op.out.dtype, op.out.rows, op.out.cols, dim);
    if (op.positions) column("positions", op.positions, DType::i32, op.out.rows);
  }

  void operator()(const Attend& op) const {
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
            "{}: {} queries and {} keys do not make {} sequences", op_name_, op.queries(), keys,
            op.sequences);
    require(std::max(op.queries(), keys) < 1 << 29, "{}: {} queries and {} keys are past the limit of 2^29",
            op_name_, op.queries(), keys);
  }

  void operator()(const AttendGrad& op) const {
    (*this)(op.forward);
    like("d_out", op.d_out, op.forward.out);
    like("d_q", op.d_q, op.forward.out);
    shape("d_k", op.d_k, op.d_q.dtype, op.forward.keys(), op.forward.heads.kv_width());
    like("d_v", op.d_v, op.d_k);
  }

 private:
  void gradient_scale(const Tensor& scale, const Tensor& losses) const {
    if (scale) column("gradient_scale", scale, losses.dtype, scale.rows == 1 ? 1 : losses.rows);
  }

  using Name = std::string_view;

  [[noreturn]] void reject(Name name, const Tensor& tensor, std::string_view wanted) const {
    fail("{}: {} must be {}, but is {}", op_name_, name, wanted, tensor.describe());
  }

  void shape(Name name, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols,
             bool may_be_packed = false) const {
    const bool matches = tensor && tensor.dtype == dtype && tensor.rows == rows && tensor.cols == cols;
    if (!matches || (tensor.packed && !may_be_packed)) {
      reject(name, tensor, fmt::format("{}[{}, {}]", name_of(dtype), rows, cols));
    }
    if (tensor.count() == 0) reject(name, tensor, "non-empty");
  }

  void encoded(Name name, const EncodedTensor& tensor, DType plain, int64_t rows, int64_t cols,
               bool may_be_packed = false) const {
    const Encoding& encoding = tensor.encoding;
    if (encoding.is_plain()) return shape(name, tensor, plain, rows, cols, may_be_packed);
    if (encoding.is_integer() && cols % kIntegerChunk != 0) reject(name, tensor, "in whole chunks of 32");
    shape(name, tensor, encoding.code_type(), rows, encoding.code_cols(cols), may_be_packed);
    shape("scales", tensor.scales, encoding.scale_type(), rows, encoding.scale_cols(cols), may_be_packed);
  }

  void like(Name name, const Tensor& tensor, const Tensor& model) const {
    shape(name, tensor, model.dtype, model.rows, model.cols);
  }

  void column(Name name, const Tensor& tensor, DType dtype, int64_t rows) const {
    shape(name, tensor, dtype, rows, 1);
  }

  void gradient(Name name, const Tensor& tensor, const Tensor& parameter) const {
    shape(name, tensor, wide_type(parameter.dtype), parameter.rows, parameter.cols);
  }

  void activations(Name name, const Tensor& tensor) const {
    if (size_of(tensor.dtype) != 2 && tensor.dtype != wide_type(tensor.dtype))
      reject(name, tensor, "bf16, f16, f32 or f64");
    like(name, tensor, tensor);
  }

  void groups(const Heads& heads) const {
    require(heads.kv > 0 && heads.query % heads.kv == 0, "{}: {} query heads cannot share {} key heads",
            op_name_, heads.query, heads.kv);
  }

  void fused(Name name, const Tensor& tensor, const Heads& heads, int64_t width) const {
    if (heads.kv != 0) groups(heads);
    require(heads.dim % 2 == 0, "{}: heads of dimension {} cannot be rotated", op_name_, heads.dim);
    activations(name, tensor);
    shape(name, tensor, tensor.dtype, tensor.rows, width);
  }

  int64_t experts_in(const Tensor& offsets) const {
    if (!offsets) return 1;
    column("offsets", offsets, DType::i32, offsets.rows);
    return offsets.rows - 1;
  }

  void state(Name name, const Tensor& tensor) const {
    shape(name, tensor, tensor.dtype == DType::bf16 ? DType::bf16 : wide_type(tensor.dtype), tensor.rows,
          tensor.cols);
  }

  void direction(const Tensor& tensor, const Tensor& its_state) const {
    const DType dtype = tensor.dtype == DType::bf16 ? DType::bf16 : its_state.dtype;
    shape("direction", tensor, dtype, its_state.rows, its_state.cols);
  }

  void laid_out(Name name, const Tensor& tensor, const HeadLayout& layout, DType dtype, int64_t rows,
                int64_t width, int64_t dim) const {
    if (!layout) return shape(name, tensor, dtype, rows, width);
    if (rows % layout.length != 0) reject(name, tensor, "whole sequences");
    shape(name, tensor, dtype, 1, layout.offset(rows - 1, width / dim - 1) + dim);
  }

  template <class Record>
  void records(Name name, const Tensor& tensor, int64_t rows) const {
    shape(name, tensor, DType::i32, rows, kWordsIn<Record>);
  }

  // What QkvPrepare shares with its gradient.
  void rotation(const auto& op, const Tensor& qkv) const {
    column("positions", op.positions, DType::i32, qkv.rows);
    shape("rotary", op.rotary, wide_type(qkv.dtype), op.rotary.rows,
          std::min<int64_t>(op.rotary.cols / 2 * 2, op.heads.dim));
    if (op.query_scales) column("query_scales", op.query_scales, wide_type(qkv.dtype), op.rotary.rows);
    if (op.q_gain || op.k_gain || op.normalises_values) {
      const bool per_head = op.q_gain.cols == op.heads.dim || op.normalises_values;
      shape("q_gain", op.q_gain, qkv.dtype, 1, per_head ? op.heads.dim : op.heads.q_width());
      if (op.heads.kv > 0)
        shape("k_gain", op.k_gain, qkv.dtype, 1, per_head ? op.heads.dim : op.heads.kv_width());
    }
  }

  // What Attention shares with its gradient.
  void attention(const auto& op) const {
    groups(op.heads);
    records<Tile>("tiles", op.tiles, op.tiles.rows);
    column("tile_count", op.tile_count, DType::i32, 1);
    shape("out", op.out, op.qkv.dtype, op.qkv.rows, op.heads.q_width());
    if (op.log_sums) shape("log_sums", op.log_sums, wide_type(op.qkv.dtype), op.qkv.rows, op.heads.query);
  }

  // What DeltaNet shares with its gradient.
  void delta_net(const DeltaNet& op, const Tensor& out) const {
    const DeltaHeads& heads = op.heads;
    groups({heads.value, heads.key, heads.key_dim});
    activations("out", out);
    shape("out", out, out.dtype, out.rows, heads.value_width());
    shape("projected", op.projected, out.dtype, out.rows, heads.width());
    shape("gates", op.gates, out.dtype, out.rows, int64_t{2} * heads.value);
    shape("filter", op.filter, out.dtype, heads.convolved_width(),
          std::min<int64_t>(op.filter.cols, DeltaHeads::kMaxTaps));
    shape("log_rates", op.log_rates, out.dtype, 1, heads.value);
    like("step_biases", op.step_biases, op.log_rates);
    shape("gain", op.gain, out.dtype, 1, heads.value_dim);
    records<SequenceSpan>("spans", op.spans, op.spans.rows);
    records<Chunk>("chunks", op.chunks, op.chunks.rows);
    column("counts", op.counts, DType::i32, 2);
  }

  void factors(Name name, const Tensor& tensor, const Tensor& x) const {
    shape(name, tensor, x.dtype, x.rows, tensor.cols == 1 ? 1 : x.cols);
  }

  void cache(const auto& op) const {
    const DType dtype = op.cache.dtype == DType::fp8 ? DType::fp8 : op.qkv.dtype;
    shape("cache", op.cache, dtype, op.cache.rows, op.heads.page_elements());
  }

  void optimizer(const auto& op, Name name, const Tensor& first_state) const {
    state(name, first_state);
    records<AdamControls>("controls", op.controls, 1);
    column("gradient_norm", op.gradient_norm, wide_type(first_state.dtype), 1);
  }

  // What the ops that change a master share.
  void descent(const auto& op) const {
    optimizer(op, "master", op.master);
    if (op.weight) shape("weight", op.weight, DType::bf16, op.master.rows, op.master.cols);
  }

  std::string_view op_name_;
};

}  // namespace

void check(const Op& op) { std::visit(ShapeChecker(name_of(op)), op); }

}  // namespace tonic
