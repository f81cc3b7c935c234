#include "program/backward.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/error.h"

namespace tonic {
namespace {

// One rule for each differentiable op. A rule reads the gradients of the op's outputs and contributes to
// those of its inputs. Gradients of activations are never changed in place, so two values may share one.
class BackwardRules {
 public:
  BackwardRules(Program& out, Gradients gradients, const DeviceInfo& device)
      : out_(out), gradients_(std::move(gradients)), device_(device) {}

  // From here on `copy` stands for `value`, and takes over its gradient.
  void substitute(const Tensor& value, const Tensor& copy) {
    if (Tensor gradient = take(value)) gradients_[copy.storage.get()] = std::move(gradient);
  }

  // Appends the rules of a segment's ops, from the last to the first.
  void differentiate(const std::vector<Op>& ops) {
    for (const Op& op : ops) {
      const auto* product = std::get_if<Linear>(&op);
      if (product != nullptr && product->gated) gatings_[product->gated.storage.get()] = *product;
      if (const auto* cast = std::get_if<Cast>(&op)) {
        casts_[cast->out.storage.get()] = *cast;
        if (cast->glu) gating_casts_[cast->x.storage.get()] = *cast;
      }
    }
    for (size_t i = ops.size(); i-- > 0;)
      with_wide_gradients(out_, gradients_, needing_wide_gradients(ops[i]),
                          [&] { std::visit(*this, ops[i]); });
  }

  // Has the weights' gradients compute these norms' outputs again, which costs little and spares keeping
  // them.
  void renew_norms(const std::vector<Op>& ops) {
    for (const Op& op : ops) {
      const auto* norm = std::get_if<Norm>(&op);
      if (norm != nullptr && !norm->add_after) norms_[norm->out.storage.get()] = *norm;
    }
  }

  void operator()(const Gather& op) {
    if (is_trained(op.table))
      out_.emit(GatherGrad{of(op.out), op.indices, op.order, of(op.table), op.frozen_row});
  }

  void operator()(const Add& op) {
    contribute(op.a, of(op.out));
    contribute(op.b, of(op.out));
  }

  void operator()(const Norm& op) {
    const Tensor& normalised = op.add_before ? op.sum : op.x;
    const NormGrad grad = out_.emit(NormGrad{.d_out = of(op.out),
                                             .x = normalised,
                                             .gain = op.gain,
                                             .addend = take(normalised),
                                             .d_x = out_.temporary_like(op.x),
                                             .d_gain = of_gain(op.gain),
                                             .eps = op.eps,
                                             .centered = op.centered,
                                             .d_bias = is_trained(op.bias) ? of(op.bias) : Tensor{}});
    contribute(op.x, grad.d_x);
    if (op.add_before) contribute(op.add_before, grad.d_x);
    if (op.add_after) contribute(op.add_after, grad.d_out);
  }

  void operator()(const Linear& op) {
    if (gradients_.contains(op.gated.storage.get())) (*this)(Glu{op.out, op.gated, op.glu});
    const Tensor d_out = of(op.out);
    const Tensor x = differentiate_input(op, d_out);
    if (is_trained(op.weight)) out_.emit(LinearWeightGrad{d_out, renewed(x), of(op.weight), op.offsets});
    if (is_trained(op.bias)) out_.emit(BiasGrad{d_out, of(op.bias), op.offsets});
  }

  // A cast passes its gradient straight through, so the rule of the product that reads it covers both.
  void operator()(const Cast& /*op*/) {}

  void operator()(const Fp8Product& op) {
    const Cast& input = casts_.at(op.a.storage.get());
    const Cast& weight = casts_.at(op.b.storage.get());
    const Cast d_out = cast_gradient_of(op);
    const Cast turned = out_.emit(Cast{.x = weight.x,
                                       .transposed = out_.temporary(DType::fp8, op.b.cols, op.b.rows),
                                       .scale = out_.temporary_like(weight.scale),
                                       .guess = weight.guess});
    const Tensor& x = input.glu ? input.out : input.x;
    contribute(x, out_.emit(Fp8Product{.a = d_out.out,
                                       .a_scale = d_out.scale,
                                       .b = turned.transposed,
                                       .b_scale = turned.scale,
                                       .addend = take(x),
                                       .out = out_.temporary(op.out.dtype, x.rows, x.cols)})
                      .out);
    out_.emit(Fp8Product{.a = d_out.transposed,
                         .a_scale = d_out.scale,
                         .b = input.transposed,
                         .b_scale = input.scale,
                         .addend = of(weight.x),
                         .out = of(weight.x)});
    if (op.bias) out_.emit(BiasGrad{d_out.x, of(op.bias)});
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
                                                         .d_q_gain = of_gain(op.q_gain),
                                                         .d_k_gain = of_gain(op.k_gain),
                                                         .heads = op.heads,
                                                         .eps = op.eps,
                                                         .clip = op.clip});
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

  void operator()(const Glu& op) {
    contribute(
        op.gate_up,
        out_.emit(GluGrad{of(op.out), op.gate_up, out_.temporary_like(op.gate_up), op.shape}).d_gate_up);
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
    contribute(
        op.x,
        out_.emit(Combine{.routes = of(op.out), .places = op.places, .out = out_.temporary_like(op.x)}).out);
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
  // Returns x for the weight's gradient. One that came from a SwiGLU epilogue is made again in passing.
  Tensor differentiate_input(const Linear& op, const Tensor& d_out) {
    const auto found = gatings_.find(op.x.storage.get());
    if (found == gatings_.end()) {
      const LinearInputGrad grad{d_out, op.weight, take(op.x), out_.temporary_like(op.x), op.offsets};
      contribute(op.x, out_.emit(grad).d_x);
      return op.x;
    }
    const Linear& gating = found->second;
    const LinearInputGrad grad{.d_out = d_out,
                               .weight = op.weight,
                               .d_x = out_.temporary_like(gating.out),
                               .offsets = op.offsets,
                               .gate_up = gating.out,
                               .gated = is_trained(op.weight) ? out_.temporary_like(op.x) : Tensor{},
                               .glu = gating.glu};
    contribute(gating.out, out_.emit(grad).d_x);
    return grad.gated;
  }

  Tensor renewed(const Tensor& x) {
    const auto found = norms_.find(x.storage.get());
    if (found == norms_.end()) return x;
    Norm norm = found->second;
    if (norm.add_before) norm.x = norm.sum;
    norm.add_before = norm.sum = {};
    norm.out = out_.temporary_like(x);
    return out_.emit(norm).out;
  }

  // A gradient that comes back through SwiGLU is cast as it is computed, unless a bias needs it too.
  Cast cast_gradient_of(const Fp8Product& op) {
    Cast cast{.guess = op.gradient_guess};
    if (const auto gating = gating_casts_.find(op.out.storage.get()); gating != gating_casts_.end()) {
      if (op.bias) {
        (*this)(Glu{op.out, gating->second.out, *gating->second.glu});
      } else {
        cast = {
            .x = op.out, .d_gated = of(gating->second.out), .glu = gating->second.glu, .guess = cast.guess};
      }
    }
    if (!cast.x) cast.x = of(op.out);
    cast.out = out_.temporary(DType::fp8, op.out.rows, op.out.cols);
    cast.transposed = out_.temporary(DType::fp8, op.out.cols, op.out.rows);
    cast.scale = out_.temporary_like(cast.guess);
    return out_.emit(cast);
  }

  // An op's parameters, but for a weight whose gradient's product can add to bf16.
  std::vector<Tensor> needing_wide_gradients(const Op& op) const {
    if (const auto* gather = std::get_if<Gather>(&op)) return {gather->table};
    if (const auto* norm = std::get_if<Norm>(&op)) return {norm->gain, norm->bias};
    if (const auto* rotation = std::get_if<QkvPrepare>(&op)) return {rotation->q_gain, rotation->k_gain};
    if (const auto* attention = std::get_if<Attention>(&op)) return {attention->sinks};
    if (const auto* product = std::get_if<Fp8Product>(&op)) return {product->bias};
    const auto* product = std::get_if<Linear>(&op);
    if (product == nullptr) return {};
    return {product->bias, device_.bf16_weight_gradients && !product->offsets ? Tensor{} : product->weight};
  }

  Tensor of(const Tensor& value) const {
    if (!value) return {};
    const auto found = gradients_.find(value.storage.get());
    if (found == gradients_.end()) fail("no gradient reaches {}", value.describe());
    return found->second;
  }

  bool is_trained(const Tensor& parameter) const { return gradients_.contains(parameter.storage.get()); }

  // Norms take their gain's gradient in passing, so a frozen gain's goes to a temporary that nothing reads.
  Tensor of_gain(const Tensor& gain) {
    return gain && !is_trained(gain) ? out_.temporary(wide_type(gain.dtype), gain.rows, gain.cols) : of(gain);
  }

  // Removes what has been contributed so far, if anything, for an op that can add it in passing.
  Tensor take(const Tensor& value) {
    auto entry = gradients_.extract(value.storage.get());
    return entry ? std::move(entry.mapped()) : Tensor{};
  }

  void contribute(const Tensor& value, const Tensor& gradient) {
    const Tensor earlier = take(value);
    gradients_[value.storage.get()] =
        earlier ? out_.emit(Add{earlier, gradient, out_.temporary_like(gradient)}).out : gradient;
  }

  Program& out_;
  Gradients gradients_;
  const DeviceInfo& device_;
  std::unordered_map<const Storage*, Cast> casts_;         // By their `out`.
  std::unordered_map<const Storage*, Cast> gating_casts_;  // Those with a `glu`, by their `x`.
  std::unordered_map<const Storage*, Linear> gatings_;     // By their `gated`.
  std::unordered_map<const Storage*, Norm> norms_;         // Those to be renewed, by their `out`.
};

// How many of a segment's ops have to run again. No rule reads the result of a product or a sum, except as
// the input of another product, so those that close the segment need not.
size_t ops_to_replay(const std::vector<Op>& ops) {
  std::vector<const Storage*> factors;
  size_t count = ops.size();
  if (count > 0 && std::holds_alternative<Fp8Product>(ops.back())) return count - 1;
  for (; count > 0; --count) {
    const auto* sum = std::get_if<Add>(&ops[count - 1]);
    const auto* product = std::get_if<Linear>(&ops[count - 1]);
    if (sum == nullptr && (product == nullptr || product->gated)) break;
    if (std::ranges::count(factors, (sum != nullptr ? sum->out : product->out).storage.get()) > 0) break;
    if (product != nullptr) factors.push_back(product->x.storage.get());
  }
  return count;
}

// Emits the ops again with new temporaries, and rewrites them to match. The originals then die with the
// forward pass, and the backward rules see only the copies.
void replay(Program& program, std::vector<Op>& ops, size_t first_index, BackwardRules& rules) {
  std::unordered_map<const Storage*, Tensor> copies;
  const size_t replayed = ops_to_replay(ops);
  for (size_t i = 0; i < ops.size(); ++i) {
    const bool needed = i < replayed;
    for_each_operand(ops[i], [&](Tensor& tensor) {
      if (needed && program.writer_of(tensor) == first_index + i) {
        const Tensor& copy = copies[tensor.storage.get()] = program.temporary_like(tensor);
        rules.substitute(tensor, copy);
      }
      if (const auto found = copies.find(tensor.storage.get()); found != copies.end()) tensor = found->second;
    });
    if (needed) program.emit(ops[i]);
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
  BackwardRules rules(program, std::move(gradients), device);
  const std::vector<size_t> ends = program.segment_ends();
  for (size_t segment = ends.size(); segment-- > 0;) {
    const size_t begin = segment == 0 ? 0 : ends[segment - 1];
    std::vector<Op> ops(program.ops().begin() + begin, program.ops().begin() + ends[segment]);
    if (recompute == Recompute::full) replay(program, ops, begin, rules);
    if (recompute == Recompute::none) rules.renew_norms(ops);
    rules.differentiate(ops);
  }
}

}  // namespace tonic
