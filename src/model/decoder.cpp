#include "model/decoder.h"

#include <cmath>
#include <utility>

#include "model/tensor_parallel.h"

namespace tonic {
namespace {

// A role's product, still without its outputs. Emits whatever prepares its input.
Linear begin_linear(Program& program, const Model& model, const Tensor& x, Role role, int layer,
                    const Tensor& offsets) {
  const Weight& weight = model.weight(role, layer);
  Linear linear{.x = x,
                .weight = weight.values,
                .weight_scales = weight.scales,
                .bias = model.bias(role, layer),
                .offsets = offsets,
                .weight_exponents = weight.exponents};
  if (weight.scales && model.backend().info().fp8_products) {
    const Quantize quantized = program.emit(
        Quantize{x, program.temporary(DType::fp8, x.rows, x.cols), program.temporary(DType::f32, x.rows, 1)});
    linear.x = quantized.out;
    linear.x_scales = quantized.scales;
  }
  return linear;
}

GluShape glu_of(const FeedForwardSpec& spec) {
  const auto [slope, limit, shift] = spec.swiglu;
  return {static_cast<float>(slope), static_cast<float>(limit), static_cast<float>(shift)};
}

class DecoderEmitter {
 public:
  DecoderEmitter(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache,
                 const Fp8Projections* fp8, const Tensor* wanted)
      : program_(program),
        model_(model),
        spec_(model.spec()),
        batch_(batch),
        cache_(cache),
        fp8_(fp8),
        wanted_(wanted) {}

  Tensor emit() {
    residual_ = look_up(Role::embedding, batch_.tokens, batch_.order, spec_.padding_token.value_or(-1));
    if (spec_.learned_positions)
      pending_ = look_up(Role::positions, batch_.positions, batch_.position_order, -1);
    program_.end_segment();
    for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
      if (drops_rows(layer) && wanted_->rows == 0) {
        prepare_qkv(layer, block_input(layer, Role::attention_norm));
        program_.end_segment();
        return {};
      }
      block(layer, Role::attention_norm, &DecoderEmitter::attention);
      block(layer, Role::feed_forward_norm, &DecoderEmitter::feed_forward);
      program_.end_segment();
    }
    Tensor hidden = normalised_stream(Role::final_norm, kNoLayer);
    program_.end_segment();
    return hidden;
  }

 private:
  using Body = Tensor (DecoderEmitter::*)(int layer, const Tensor& x);

  void block(int layer, Role norm, Body body) {
    const Tensor output = summed((this->*body)(layer, block_input(layer, norm)));
    if (normalises_first(layer)) {
      pending_ = output;
    } else {
      residual_ = emit_norm(norm, layer, {.x = output, .add_after = residual_}).out;
    }
  }

  Tensor block_input(int layer, Role norm) {
    return normalises_first(layer) ? normalised_stream(norm, layer) : stream();
  }

  bool normalises_first(int layer) const { return spec_.layers[layer].norm_placement == NormPlacement::pre; }

  // Rows meet only in attention, so after the last layer's, those that nobody wants have done their part.
  bool drops_rows(int layer) const { return wanted_ != nullptr && layer + 1 == std::ssize(spec_.layers); }

  Tensor wanted_rows(const Tensor& x) {
    return program_.emit(Gather{.table = x, .indices = *wanted_, .out = activations(wanted_->rows, x.cols)})
        .out;
  }

  // Under tensor parallelism, a block's body gives this rank's share of its output.
  Tensor summed(const Tensor& share) {
    return emit_rank_sum(program_, model_.format().tensor_parallel, share);
  }

  PageInputs pages(int layer) const {
    return cache_ != nullptr ? batch_.pages[cache_->group_of(layer)] : PageInputs{};
  }

  QkvPrepare prepare_qkv(int layer, const Tensor& x) {
    const AttentionSpec& spec = spec_.layers[layer].attention;
    const Heads heads = heads_of(spec);
    const Tensor cache = cache_ != nullptr ? cache_->layer(layer) : Tensor{};
    const Tensor qkv = project(x, Role::qkv, layer);
    QkvPrepare prepared{.qkv = qkv,
                        .q_gain = model_.values(Role::q_norm, layer),
                        .k_gain = model_.values(Role::k_norm, layer),
                        .positions = batch_.positions,
                        .rotary = model_.rotary_table(layer),
                        .slots = pages(layer).slots,
                        .cache = cache,
                        .out = activations(x.rows, cache ? heads.q_width() : qkv.cols),
                        .heads = heads,
                        .eps = static_cast<float>(spec_.norm_eps),
                        .clip = static_cast<float>(spec.clip)};
    emit_shared_qk_norm(program_, model_.format().tensor_parallel, prepared);
    return program_.emit(prepared);
  }

  Tensor attention(int layer, const Tensor& x) {
    const AttentionSpec& spec = spec_.layers[layer].attention;
    const Heads heads = heads_of(spec);
    const QkvPrepare prepared = prepare_qkv(layer, x);
    const Attention mixed =
        program_.emit(Attention{.qkv = prepared.out,
                                .tiles = batch_.tiles,
                                .tile_count = batch_.tile_count,
                                .cache = prepared.cache,
                                .page_table = pages(layer).table,
                                .out = activations(x.rows, heads.q_width()),
                                .log_sums = has_gradient() ? wide(x.rows, heads.query) : Tensor{},
                                .heads = heads,
                                .scale = static_cast<float>(1 / std::sqrt(spec.head_dim)),
                                .window = static_cast<int32_t>(spec.window),
                                .sinks = model_.values(Role::sinks, layer)});
    if (!drops_rows(layer)) return project(mixed.out, Role::attention_out, layer);
    residual_ = wanted_rows(residual_);
    return project(wanted_rows(mixed.out), Role::attention_out, layer);
  }

  Tensor feed_forward(int layer, const Tensor& x) {
    const auto& router = spec_.layers[layer].feed_forward.router;
    if (!router) return perceptron(layer, x, {});

    const Route route = dispatch(x, emit_linear(program_, model_, x, Role::router, layer), *router);
    const Tensor outputs = perceptron(layer, route.dispatched, route.offsets);
    return program_.emit(Combine{outputs, route.places, route.weights, activations(x.rows, x.cols)}).out;
  }

  // Gives the operands of the fused Route, whether that is what it emits or its three parts.
  Route dispatch(const Tensor& x, const Tensor& logits, const RouterSpec& router) {
    Route route{.logits = logits,
                .experts = integers(x.rows, router.active),
                .weights = wide(x.rows, router.active),
                .renormalise = router.renormalise,
                .x = x,
                .places = integers(x.rows, router.active),
                .offsets = integers(router.experts + 1, 1),
                .dispatched = activations(x.rows * router.active, x.cols)};
    if (cache_ != nullptr && model_.backend().info().fused_routing) return program_.emit(route);
    program_.emit(Route{logits, route.experts, route.weights, route.renormalise});
    program_.emit(SortRoutes{route.experts, route.places, route.offsets});
    program_.emit(Dispatch{x, route.places, route.dispatched});
    return route;
  }

  // One dense feed-forward network, or with offsets one for each expert.
  Tensor perceptron(int layer, const Tensor& x, const Tensor& offsets) {
    const FeedForwardSpec& spec = spec_.layers[layer].feed_forward;
    if (in_fp8(Role::down, layer) && spec.activation == Activation::swiglu)
      return fp8_->emit(program_, project(x, Role::gate_up, layer), Role::down, layer, glu_of(spec));
    return project(activated(layer, x, offsets), Role::down, layer, offsets);
  }

  Tensor activated(int layer, const Tensor& x, const Tensor& offsets) {
    const FeedForwardSpec& spec = spec_.layers[layer].feed_forward;
    const GluShape glu = glu_of(spec);
    if (spec.activation == Activation::swiglu && takes_epilogue(Role::gate_up, layer)) {
      Linear linear = begin_linear(program_, model_, x, Role::gate_up, layer, offsets);
      if (has_gradient()) linear.out = activations(x.rows, 2 * spec.intermediate);
      linear.gated = activations(x.rows, spec.intermediate);
      linear.glu = glu;
      return program_.emit(linear).gated;
    }
    const Tensor widened = project(x, Role::gate_up, layer, offsets);
    const Tensor out = activations(x.rows, spec.intermediate);
    return spec.activation == Activation::swiglu ? program_.emit(Glu{widened, out, glu}).out
                                                 : program_.emit(Gelu{widened, out}).out;
  }

  Tensor project(const Tensor& x, Role role, int layer, const Tensor& offsets = {}) {
    return in_fp8(role, layer) ? fp8_->emit(program_, x, role, layer)
                               : emit_linear(program_, model_, x, role, layer, offsets);
  }

  bool in_fp8(Role role, int layer) const { return fp8_ != nullptr && fp8_->takes(role, layer); }
  bool has_gradient() const { return model_.format().trainable && cache_ == nullptr; }

  // An adapter's share is added after the product, which leaves no place for an epilogue.
  bool takes_epilogue(Role role, int layer) const {
    return model_.backend().info().fused_products && !model_.weight(role, layer).lora;
  }

  Tensor look_up(Role table, const Tensor& indices, const Tensor& order, int32_t frozen_row) {
    return program_
        .emit(
            Gather{model_.values(table), indices, order, activations(indices.rows, spec_.hidden), frozen_row})
        .out;
  }

  // Completes a Norm whose inputs are filled in.
  Norm emit_norm(Role role, int layer, Norm norm) {
    norm.gain = model_.values(role, layer);
    norm.bias = model_.bias(role, layer);
    if (norm.add_before) norm.sum = program_.temporary_like(norm.x);
    norm.out = program_.temporary_like(norm.x);
    norm.eps = static_cast<float>(spec_.norm_eps);
    norm.centered = spec_.norm_kind != NormKind::rms;
    return program_.emit(norm);
  }

  // norm(residual_ + pending_), which also settles the sum.
  Tensor normalised_stream(Role role, int layer) {
    const Norm norm = emit_norm(role, layer, {.x = residual_, .add_before = std::exchange(pending_, {})});
    if (norm.sum) residual_ = norm.sum;
    return norm.out;
  }

  // residual_ + pending_, where no norm follows to absorb the addition.
  Tensor stream() {
    if (const Tensor addend = std::exchange(pending_, {})) {
      residual_ = program_.emit(Add{residual_, addend, program_.temporary_like(addend)}).out;
    }
    return residual_;
  }

  Tensor activations(int64_t rows, int64_t cols) {
    return program_.temporary(model_.format().activations, rows, cols);
  }
  Tensor wide(int64_t rows, int64_t cols) {
    return program_.temporary(wide_type(model_.format().activations), rows, cols);
  }
  Tensor integers(int64_t rows, int64_t cols) { return program_.temporary(DType::i32, rows, cols); }

  Program& program_;
  const Model& model_;
  const ModelSpec& spec_;
  const BatchInputs& batch_;
  const KvCache* cache_;
  const Fp8Projections* fp8_;
  const Tensor* wanted_;  // Null for every row.

  // The residual stream is residual_ + pending_: a block's output waits for the next norm to add it in
  // passing.
  Tensor residual_;
  Tensor pending_;
};

// What an adapter adds to its projection of x.
Tensor emit_lora(Program& program, const LoraWeights& lora, Tensor x) {
  for (const Tensor& factor : {lora.a, lora.scale, lora.b}) {
    x = program.emit(Linear{.x = x, .weight = factor, .out = program.temporary(x.dtype, x.rows, factor.rows)})
            .out;
  }
  return x;
}

}  // namespace

Tensor emit_decoder(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache,
                    const Fp8Projections* fp8) {
  return DecoderEmitter(program, model, batch, cache, fp8, nullptr).emit();
}

Tensor emit_decoder_rows(Program& program, const Model& model, const BatchInputs& batch, const KvCache& cache,
                         const Tensor& rows) {
  return DecoderEmitter(program, model, batch, &cache, nullptr, &rows).emit();
}

Tensor emit_linear(Program& program, const Model& model, const Tensor& x, Role role, int layer,
                   const Tensor& offsets) {
  const Weight& weight = model.weight(role, layer);
  const Tensor adaptation = weight.lora ? emit_lora(program, *weight.lora, x) : Tensor{};
  Linear linear = begin_linear(program, model, x, role, layer, offsets);
  linear.out = program.temporary(x.dtype, x.rows, weight.values.rows / (offsets ? offsets.rows - 1 : 1));
  program.emit(linear);
  return adaptation ? program.emit(Add{linear.out, adaptation, program.temporary_like(adaptation)}).out
                    : linear.out;
}

}  // namespace tonic
