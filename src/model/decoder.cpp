#include "model/decoder.h"

#include <cmath>

#include "model/tensor_parallel.h"

namespace tonic {
namespace {

GluShape glu_of(const FeedForwardSpec& spec) {
  const auto [slope, limit, shift] = spec.swiglu;
  return {static_cast<float>(slope), static_cast<float>(limit), static_cast<float>(shift)};
}

class DecoderEmitter {
 public:
  DecoderEmitter(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache,
                 const Tensor* wanted)
      : program_(program),
        model_(model),
        spec_(model.spec()),
        batch_(batch),
        cache_(cache),
        wanted_(wanted) {}

  Tensor emit() {
    residual_ = look_up(Role::embedding, batch_.tokens, batch_.order, spec_.padding_token.value_or(-1));
    if (spec_.learned_positions)
      add_to_residual(look_up(Role::positions, batch_.positions, batch_.position_order, -1));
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
    Tensor hidden = normalised(residual_, Role::final_norm, kNoLayer);
    program_.end_segment();
    return hidden;
  }

 private:
  using Body = Tensor (DecoderEmitter::*)(int layer, const Tensor& x);

  void block(int layer, Role norm, Body body) {
    const Tensor output = summed((this->*body)(layer, block_input(layer, norm)));
    add_to_residual(normalises_first(layer) ? output : normalised(output, norm, layer));
  }

  Tensor block_input(int layer, Role norm) {
    return normalises_first(layer) ? normalised(residual_, norm, layer) : residual_;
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

    const Route route = program_.emit(Route{.logits = project(x, Role::router, layer),
                                            .experts = integers(x.rows, router->active),
                                            .weights = wide(x.rows, router->active),
                                            .renormalise = router->renormalise});
    const SortRoutes sorted = program_.emit(
        SortRoutes{route.experts, integers(x.rows, router->active), integers(router->experts + 1, 1)});
    const Tensor routes =
        program_.emit(Dispatch{x, sorted.places, activations(sorted.places.count(), x.cols)}).out;
    const Tensor outputs = perceptron(layer, routes, sorted.offsets);
    return program_.emit(Combine{outputs, sorted.places, route.weights, activations(x.rows, x.cols)}).out;
  }

  // One dense feed-forward network, or with offsets one for each expert.
  Tensor perceptron(int layer, const Tensor& x, const Tensor& offsets) {
    const FeedForwardSpec& spec = spec_.layers[layer].feed_forward;
    const Tensor widened = project(x, Role::gate_up, layer, offsets);
    const Tensor activated = activations(x.rows, spec.intermediate);
    if (spec.activation == Activation::swiglu) {
      program_.emit(Glu{widened, activated, glu_of(spec)});
    } else {
      program_.emit(Gelu{widened, activated});
    }
    return project(activated, Role::down, layer, offsets);
  }

  Tensor project(const Tensor& x, Role role, int layer, const Tensor& offsets = {}) {
    return emit_linear(program_, model_, x, role, layer, offsets);
  }

  bool has_gradient() const { return model_.format().trainable && cache_ == nullptr; }

  Tensor look_up(Role table, const Tensor& indices, const Tensor& order, int32_t frozen_row) {
    const Tensor out = activations(indices.rows, spec_.hidden);
    return program_.emit(Gather{model_.weight(table).values, indices, order, out, frozen_row}).out;
  }

  Tensor normalised(const Tensor& x, Role role, int layer) {
    const Norm norm{.x = x,
                    .gain = model_.values(role, layer),
                    .bias = model_.bias(role, layer),
                    .out = program_.temporary_like(x),
                    .eps = static_cast<float>(spec_.norm_eps),
                    .centered = spec_.norm_kind != NormKind::rms};
    return program_.emit(norm).out;
  }

  void add_to_residual(const Tensor& x) {
    residual_ = program_.emit(Add{residual_, x, program_.temporary_like(x)}).out;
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
  const Tensor* wanted_;  // Null for every row.
  Tensor residual_;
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

Tensor emit_decoder(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache) {
  return DecoderEmitter(program, model, batch, cache, nullptr).emit();
}

Tensor emit_decoder_rows(Program& program, const Model& model, const BatchInputs& batch, const KvCache& cache,
                         const Tensor& rows) {
  return DecoderEmitter(program, model, batch, &cache, &rows).emit();
}

Tensor emit_linear(Program& program, const Model& model, const Tensor& x, Role role, int layer,
                   const Tensor& offsets) {
  const Weight& weight = model.weight(role, layer);
  const Tensor adaptation = weight.lora ? emit_lora(program, *weight.lora, x) : Tensor{};
  Linear linear{.x = x, .weight = weight.values, .bias = model.bias(role, layer), .offsets = offsets};
  if (model.backend().info().multiplies_in_fp8(weight.values.encoding)) {
    const Quantize quantize{x, program.temporary(DType::fp8, x.rows, x.cols),
                            program.temporary(DType::f32, x.rows, 1)};
    linear.x = program.emit(quantize).result();
  }
  linear.out = program.temporary(x.dtype, x.rows, weight.values.rows / linear.experts());
  program.emit(linear);
  return adaptation ? program.emit(Add{linear.out, adaptation, program.temporary_like(adaptation)}).out
                    : linear.out;
}

}  // namespace tonic
