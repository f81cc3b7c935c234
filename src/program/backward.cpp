#include "program/backward.h"

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/error.h"

namespace tonic {
namespace {

// One rule for each differentiable op. A rule reads the gradients of the op's outputs and contributes to
// those of its inputs. Gradients of activations are never changed in place, so two values may share one.
class BackwardRules {
 public:
  BackwardRules(Program& out, Gradients gradients, Recompute recompute, const DeviceInfo& device)
      : out_(out), gradients_(std::move(gradients)), recompute_(recompute), device_(device) {}

  // From here on `copy` stands for `value`, and takes over its gradient.
  void substitute(const Tensor& value, const Tensor& copy) {
    if (Tensor gradient = take(value)) gradients_[copy.storage.get()] = std::move(gradient);
  }

  // Appends the rules of a segment's ops, from the last to the first.
  void differentiate(std::span<const Op> segment) {
    segment_ = segment;
    for (size_t i = segment.size(); i-- > 0;) {
      with_wide_gradients(out_, gradients_, needing_wide_gradients(segment[i]),
                          [&] { std::visit(*this, segment[i]); });
    }
  }

  void operator()(const Gather& op) {
    if (op.copies) {
      const Combine sums{.routes = of(op.out), .places = op.copies, .out = out_.temporary_like(op.table)};
      contribute(op.table, out_.emit(sums).out);
    } else if (out_.is_temporary(op.table)) {
      const Tensor sums = out_.temporary(wide_type(op.table.dtype), op.table.rows, op.table.cols);
      out_.emit(Clear{sums});
      out_.emit(GatherGrad{of(op.out), op.indices, op.order, sums, op.frozen_row});
      contribute(op.table, out_.emit(Convert{sums, out_.temporary_like(op.table)}).out);
    } else if (is_trained(op.table)) {
      out_.emit(GatherGrad{of(op.out), op.indices, op.order, of(op.table), op.frozen_row});
    }
  }

  void operator()(const Add& op) {
    contribute(op.a, of(op.out));
    contribute(op.b, of(op.out));
  }

  void operator()(const Scale& op) {
    const Tensor d_out = of(op.out);
    if (op.gates)
      contribute(op.gates,
                 out_.emit(ScaleGrad{d_out, op.x, op.gates, out_.temporary_like(op.gates)}).d_factors);
    if (is_trained(op.weights)) {
      const ScaleGrad by_row{
          .d_out = d_out, .x = op.x, .d_factors = out_.temporary(op.x.dtype, op.x.rows, 1)};
      out_.emit(BiasGrad{out_.emit(by_row).d_factors, of(op.weights), op.offsets});
    }
    contribute(
        op.x,
        out_.emit(Scale{d_out, out_.temporary_like(op.x), op.factor, op.weights, op.offsets, op.gates}).out);
  }

  void operator()(const Splice& op) {
    for (const auto& [x, columns] : {std::pair(op.a, op.of_a), {op.b, op.of_b}}) {
      if (!x) continue;
      const Splice::Columns all{.width = static_cast<int32_t>(x.cols)};
      contribute(x,
                 out_.emit(Splice{of(op.out), columns.reversed(), take(x), all, out_.temporary_like(x)}).out);
    }
  }

  void operator()(const Norm& op) {
    const NormGrad grad = out_.emit(NormGrad{.d_out = of(op.out),
                                             .x = op.x,
                                             .gain = op.gain,
                                             .addend = take(op.x),
                                             .d_x = out_.temporary_like(op.x),
                                             .d_gain = in_passing(op.gain),
                                             .eps = op.eps,
                                             .centered = op.centered,
                                             .d_bias = is_trained(op.bias) ? of(op.bias) : Tensor{},
                                             .gain_offset = op.gain_offset});
    contribute(op.x, grad.d_x);
  }

  void operator()(const Linear& op) {
    const Tensor d_out = of(op.out);
    const Tensor weight = widened(out_, op.weight, op.x.cols, d_out.dtype);
    const LinearInputGrad grad{d_out, weight, take(op.x), out_.temporary_like(op.x), op.offsets};
    contribute(op.x, out_.emit(grad).d_x);
    if (is_trained(op.weight))
      out_.emit(LinearWeightGrad{d_out, rematerialized(op.x), of(op.weight), op.offsets});
    if (is_trained(op.bias)) out_.emit(BiasGrad{d_out, of(op.bias), op.offsets});
  }

  void operator()(const QkvPrepare& op) {
    const bool is_linear = !op.q_gain && op.clip == kNoLimit;  // Then the input need not be kept.
    const QkvPrepareGrad grad = out_.emit(QkvPrepareGrad{.d_out = of(op.out),
                                                         .qkv = is_linear ? Tensor{} : op.qkv,
                                                         .q_gain = op.q_gain,
                                                         .k_gain = op.k_gain,
                                                         .positions = op.positions,
                                                         .rotary = op.rotary,
                                                         .d_qkv = out_.temporary_like(op.qkv),
                                                         .d_q_gain = in_passing(op.q_gain),
                                                         .d_k_gain = in_passing(op.k_gain),
                                                         .heads = op.heads,
                                                         .eps = op.eps,
                                                         .clip = op.clip,
                                                         .gain_offset = op.gain_offset,
                                                         .normalises_values = op.normalises_values,
                                                         .query_scales = op.query_scales});
    contribute(op.qkv, grad.d_qkv);
  }

  void operator()(const Attention& op) {
    const AttentionGrad grad = out_.emit(AttentionGrad{.d_out = of(op.out),
                                                       .qkv = op.qkv,
                                                       .out = op.out,
                                                       .log_sums = op.log_sums,
                                                       .tiles = op.tiles,
                                                       .tile_count = op.tile_count,
                                                       .d_qkv = out_.temporary_like(op.qkv),
                                                       .heads = op.heads,
                                                       .scale = op.scale,
                                                       .window = op.window});
    if (is_trained(op.sinks)) out_.emit(SinkGrad{grad.d_out, op.out, op.log_sums, op.sinks, of(op.sinks)});
    contribute(op.qkv, grad.d_qkv);
  }

  void operator()(const Attend& op) {
    const AttendGrad grad = out_.emit(AttendGrad{of(op.out), op, out_.temporary_like(op.q),
                                                 out_.temporary_like(op.k), out_.temporary_like(op.v)});
    contribute(op.q, grad.d_q);
    contribute(op.k, grad.d_k);
    contribute(op.v, grad.d_v);
  }

  void operator()(const DeltaNet& op) {
    DeltaNetGrad grad{.d_out = of(op.out),
                      .forward = op,
                      .d_projected = out_.temporary_like(op.projected),
                      .d_gates = out_.temporary_like(op.gates),
                      .d_filter = in_passing(op.filter),
                      .d_log_rates = in_passing(op.log_rates),
                      .d_step_biases = in_passing(op.step_biases),
                      .d_gain = in_passing(op.gain)};
    grad.forward.out = {};
    contribute(op.projected, out_.emit(grad).d_projected);
    contribute(op.gates, grad.d_gates);
  }

  void operator()(const Glu& op) {
    const GluGrad grad{of(op.out), op.gate_up, out_.temporary_like(op.gate_up),
                       op.shape,   op.up,      op.up ? out_.temporary_like(op.up) : Tensor{}};
    contribute(op.gate_up, out_.emit(grad).d_gate_up);
    if (op.up) contribute(op.up, grad.d_up);
  }

  void operator()(const Gelu& op) {
    contribute(op.x, out_.emit(GeluGrad{of(op.out), op.x, out_.temporary_like(op.x)}).d_x);
  }

  void operator()(const Route& op) {
    const RouteGrad grad = out_.emit(RouteGrad{op.logits, op.experts, op.weights, of(op.weights),
                                               out_.temporary_like(op.logits), op.renormalise});
    contribute(op.logits, grad.d_logits);
  }

  void operator()(const SortRoutes& /*integers*/) {}

  void operator()(const Dispatch& op) {
    const Combine grad{.routes = of(op.out), .places = op.places, .out = out_.temporary_like(op.x)};
    contribute(op.x, out_.emit(grad).out);
  }

  void operator()(const Combine& op) {
    const CombineGrad grad =
        out_.emit(CombineGrad{of(op.out), op.routes, op.places, op.weights, out_.temporary_like(op.routes),
                              out_.temporary_like(op.weights)});
    contribute(op.routes, grad.d_routes);
    contribute(op.weights, grad.d_weights);
  }

  void operator()(const auto& op) { fail("{} has no backward rule", op.kName); }

 private:
  // The op of this segment whose `out` is x, if it is of that type.
  template <class TypedOp>
  std::optional<TypedOp> writer_of(const Tensor& x) const {
    for (const Op& op : segment_) {
      const auto* typed = std::get_if<TypedOp>(&op);
      if (typed != nullptr && typed->out.storage == x.storage) return *typed;
    }
    return std::nullopt;
  }

  // A GEMM's input, for its weight's gradient. One that is cheap to compute again need not be kept: a norm,
  // unless the segment has just been replayed, and on a GPU a SwiGLU that can be a GEMM's epilogue.
  Tensor rematerialized(const Tensor& x) {
    const auto again = [&](auto op) {
      op.out = out_.temporary_like(x);
      return out_.emit(op).out;
    };
    if (const auto norm = writer_of<Norm>(x); norm && recompute_ == Recompute::none) return again(*norm);
    if (const auto glu = writer_of<Glu>(x); glu && !device_.is_host && writer_of<Linear>(glu->gate_up))
      return again(*glu);
    return x;
  }

  // An op's parameters, but for a weight whose gradient's product can add to bf16.
  std::vector<Tensor> needing_wide_gradients(const Op& op) const {
    if (const auto* gather = std::get_if<Gather>(&op))
      return {out_.is_temporary(gather->table) ? Tensor{} : Tensor(gather->table)};
    if (const auto* norm = std::get_if<Norm>(&op)) return {norm->gain, norm->bias};
    if (const auto* rotation = std::get_if<QkvPrepare>(&op)) return {rotation->q_gain, rotation->k_gain};
    if (const auto* attention = std::get_if<Attention>(&op)) return {attention->sinks};
    if (const auto* scale = std::get_if<Scale>(&op)) return {scale->weights};
    if (const auto* net = std::get_if<DeltaNet>(&op))
      return {net->filter, net->log_rates, net->step_biases, net->gain};
    const auto* product = std::get_if<Linear>(&op);
    if (product == nullptr) return {};
    return {product->bias,
            device_.bf16_weight_gradients && !product->offsets ? Tensor{} : Tensor(product->weight)};
  }

  Tensor of(const Tensor& value) const {
    if (!value) return {};
    const auto found = gradients_.find(value.storage.get());
    if (found == gradients_.end()) fail("no gradient reaches {}", value.describe());
    return found->second.view(0, value.rows, value.cols);  // Another op may have seen it in another shape.
  }

  bool is_trained(const Tensor& parameter) const { return gradients_.contains(parameter.storage.get()); }

  // For a small parameter, whose gradient its op always takes. A frozen one's goes where nothing reads it.
  Tensor in_passing(const Tensor& parameter) {
    if (!parameter || is_trained(parameter)) return of(parameter);
    return out_.temporary(wide_type(parameter.dtype), parameter.rows, parameter.cols);
  }

  // Removes what has been contributed so far, if anything, for an op that can add it in passing.
  Tensor take(const Tensor& value) {
    auto entry = gradients_.extract(value.storage.get());
    return entry ? entry.mapped().view(0, value.rows, value.cols) : Tensor{};
  }

  void contribute(const Tensor& value, const Tensor& gradient) {
    const Tensor earlier = take(value);
    gradients_[value.storage.get()] =
        earlier ? out_.emit(Add{earlier, gradient, out_.temporary_like(gradient)}).out : gradient;
  }

  Program& out_;
  Gradients gradients_;
  Recompute recompute_;
  const DeviceInfo& device_;
  std::span<const Op> segment_;
};

// Emits a segment's ops again with new temporaries, and rewrites them to match. The originals then die with
// the forward pass, and the backward rules see only the copies.
void replay(Program& program, std::vector<Op>& ops, const auto& is_written_here, BackwardRules& rules) {
  std::unordered_map<const Storage*, Tensor> copies;
  for (Op& op : ops) {
    for_each_operand(op, [&](Tensor& tensor) {
      if (!program.is_temporary(tensor) || !is_written_here(tensor)) return;
      Tensor& copy = copies[tensor.storage.get()];
      if (!copy) rules.substitute(tensor, copy = program.temporary_like(tensor));
      tensor.storage = copy.storage;
    });
    program.emit(op);
  }
}

}  // namespace

void with_wide_gradients(Program& program, Gradients& gradients, const std::vector<Tensor>& parameters,
                         const std::function<void()>& emit) {
  std::vector<std::pair<const Storage*, Tensor>> narrow;
  for (const Tensor& parameter : parameters) {
    const auto found = gradients.find(parameter.storage.get());
    if (found == gradients.end() || found->second.dtype != DType::bf16) continue;
    narrow.emplace_back(*found);
    Tensor& total = found->second;
    total = program.emit(Convert{total, program.temporary(DType::f32, total.rows, total.cols)}).out;
  }
  emit();
  for (const auto& [parameter, total] : narrow)
    program.emit(Convert{std::exchange(gradients[parameter], total), total});
}

void append_backward(Program& program, Gradients gradients, Recompute recompute, const DeviceInfo& device) {
  BackwardRules rules(program, std::move(gradients), recompute, device);
  const auto uses = uses_in(program.ops());
  const std::vector<size_t> ends = program.segment_ends();
  for (size_t segment = ends.size(); segment-- > 0;) {
    const size_t begin = segment == 0 ? 0 : ends[segment - 1];
    std::vector<Op> ops(program.ops().begin() + begin, program.ops().begin() + ends[segment]);
    const auto is_written_here = [&](const Tensor& tensor) {
      return uses.at(tensor.storage.get()).first >= begin;
    };
    if (recompute == Recompute::full) replay(program, ops, is_written_here, rules);
    rules.differentiate(ops);
  }
}

}  // namespace tonic
