#include "model/decoder.h"

#include <cmath>

#include "model/feed_forward.h"
#include "model/mixers.h"

namespace tonic {
namespace {

class DecoderEmitter : Emitter {
 public:
  DecoderEmitter(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache,
                 const Tensor* wanted, Taps* taps = nullptr)
      : Emitter(program, model),
        mixers_(program, model, batch, cache),
        batch_(batch),
        wanted_(wanted),
        taps_(taps) {}

  Tensor emit() {
    embed();
    program_.end_segment();
    for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
      tap(layer, residual_);
      if (drops_rows(layer) && wanted_->rows == 0) {
        mixers_.emit_for_cache(layer, block_input(layer, Role::attention_norm));
        program_.end_segment();
        return {};
      }
      block(layer, Role::attention_norm, Role::attention_post_norm, &DecoderEmitter::mixer);
      block(layer, Role::feed_forward_norm, Role::feed_forward_post_norm, &DecoderEmitter::feed_forward);
      if (layer_inputs_) add_layer_input(layer);
      if (spec_.layers[layer].scales_result) residual_ = scaled(residual_, Role::result_scale, layer);
      program_.end_segment();
    }

    tap(static_cast<int>(spec_.layers.size()), residual_);

    // The head is linear, so the logits' scale can go on its far narrower input.
    Tensor hidden = scaled(normalised(residual_, Role::final_norm, kNoLayer), spec_.logit_scale);
    tap(DrafterSpec::kFinalState, hidden);
    program_.end_segment();
    return wanted_ != nullptr && needs_all_rows() && wanted_->rows > 0 ? wanted_rows(hidden) : hidden;
  }

  Tensor embedding() { return scaled(look_up_tokens(Role::embedding, spec_.hidden), spec_.embedding_scale); }

 private:
  using Body = Tensor (DecoderEmitter::*)(int layer, const Tensor& x);

  void embed() {
    residual_ = embedding();
    if (spec_.learned_positions) {
      const Gather positions{model_.weight(Role::positions).values, batch_.positions, batch_.position_order,
                             program_.temporary_like(residual_)};
      residual_ = sum(residual_, program_.emit(positions).out);
    }
    if (const int64_t width = spec_.layer_input_width; width > 0) {
      const Tensor projected =
          scaled(project(residual_, Role::layer_projections, kNoLayer), 1 / std::sqrt(spec_.hidden));
      const Tensor normed =
          normalised(projected.view(0, projected.count() / width, width), Role::layer_inputs_norm, kNoLayer);
      const Tensor looked_up =
          scaled(look_up_tokens(Role::layer_embeddings, projected.cols), std::sqrt(width));
      layer_inputs_ = scaled(sum(looked_up, normed.view(0, projected.rows, projected.cols)), std::sqrt(0.5));
    }
  }

  Tensor look_up_tokens(Role table, int64_t width) {
    const Gather gather{model_.weight(table).values, batch_.tokens, batch_.order,
                        activations(batch_.rows(), width), spec_.padding_token.value_or(-1)};
    return program_.emit(gather).out;
  }

  void block(int layer, Role norm, Role post_norm, Body body) {
    const NormPlacement placement = spec_.layers[layer].norm_placement;
    Tensor output = (this->*body)(layer, block_input(layer, norm));
    if (placement != NormPlacement::pre)
      output = normalised(output, placement == NormPlacement::post ? norm : post_norm, layer);
    residual_ = sum(residual_, scaled(output, spec_.residual_scale));
  }

  Tensor block_input(int layer, Role norm) {
    return spec_.layers[layer].norm_placement != NormPlacement::post ? normalised(residual_, norm, layer)
                                                                     : residual_;
  }

  void tap(int layer, const Tensor& state) {
    for (size_t i = 0; taps_ != nullptr && i < taps_->layers.size(); ++i) {
      if (taps_->layers[i] == layer) taps_->states[i] = state;
    }
  }

  // Even after the last mixer: for a drafter, or because adapters go by the rows of the batch.
  bool needs_all_rows() const {
    if (batch_.adapter_offsets) return true;
    return taps_ != nullptr && std::ranges::any_of(taps_->layers, [&](int layer) {
             return layer == DrafterSpec::kFinalState || layer == std::ssize(spec_.layers);
           });
  }

  // Rows meet only in mixers, so after the last layer's, those that nobody wants have done their part.
  bool drops_rows(int layer) const {
    return wanted_ != nullptr && layer + 1 == std::ssize(spec_.layers) && !needs_all_rows();
  }

  Tensor wanted_rows(const Tensor& x) {
    return program_.emit(Gather{.table = x, .indices = *wanted_, .out = activations(wanted_->rows, x.cols)})
        .out;
  }

  Tensor mixer(int layer, const Tensor& x) {
    auto [mixed, projection] = mixers_.emit(layer, x);
    if (drops_rows(layer)) {
      residual_ = wanted_rows(residual_);
      if (layer_inputs_) layer_inputs_ = wanted_rows(layer_inputs_);
      mixed = wanted_rows(mixed);
    }
    return summed_over_ranks(project(mixed, projection, layer));
  }

  Tensor feed_forward(int layer, const Tensor& x) {
    return FeedForwardEmitter(program_, model_).emit(layer, x, residual_);
  }

  void add_layer_input(int layer) {
    const auto width = static_cast<int32_t>(spec_.layer_input_width);
    const Tensor own = spliced(layer_inputs_, {.width = width, .from = layer * width});
    const Glu glu{project(residual_, Role::layer_input_gate, layer), program_.temporary_like(own),
                  glu_of(spec_.layers[layer].feed_forward), own};
    const Tensor output = project(program_.emit(glu).out, Role::layer_input_out, layer);
    residual_ = sum(residual_, normalised(output, Role::layer_input_post_norm, layer));
  }

  MixerEmitter mixers_;
  const BatchInputs& batch_;
  const Tensor* wanted_;  // Null for every row.
  Taps* taps_;
  Tensor residual_;
  Tensor layer_inputs_;  // [tokens, layers x layer_input_width], if the model has them.
};

}  // namespace

Tensor emit_decoder(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache,
                    Taps* taps) {
  return DecoderEmitter(program, model, batch, cache, nullptr, taps).emit();
}

Tensor emit_decoder_rows(Program& program, const Model& model, const BatchInputs& batch, const KvCache& cache,
                         const Tensor& rows, Taps* taps) {
  return DecoderEmitter(program, model, batch, &cache, &rows, taps).emit();
}

Tensor emit_embedding(Program& program, const Model& model, const BatchInputs& batch) {
  return DecoderEmitter(program, model, batch, nullptr, nullptr).embedding();
}

Logits emit_logits(Program& program, const Model& model, const Tensor& hidden) {
  const Tensor product = emit_linear(program, model, hidden, Role::head);
  const auto cap = static_cast<float>(model.spec().logit_cap);
  if (cap == kNoLimit) return {product};
  const SoftCap capped = program.emit(SoftCap{product, program.temporary_like(product), cap});
  return {capped.out, SoftCapGrad{capped.out, product, capped.out, cap}};
}

Tensor emit_lora(Program& program, const LoraWeights& lora, Tensor x, const Tensor& offsets) {
  for (const Tensor& factor : {lora.a, lora.scale, lora.b}) {
    Linear linear{.x = x, .weight = factor, .offsets = offsets};
    linear.out = program.temporary(x.dtype, x.rows, factor.rows / linear.experts());
    x = program.emit(linear).out;
  }
  return x;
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
