#include "model/decoder.h"

#include <cmath>
#include <utility>

namespace tonic {
namespace {

class DecoderEmitter {
 public:
  DecoderEmitter(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache)
      : program_(program), model_(model), spec_(model.spec()), batch_(batch), cache_(cache) {}

  Tensor emit() {
    const Tensor& embedding = model_.weight(Role::embedding).values;
    residual_ = program_.emit(Gather{embedding, batch_.tokens, batch_.order, activations(spec_.hidden)}).out;
    program_.end_segment();
    for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
      block(layer, Role::attention_norm, &DecoderEmitter::attention);
      block(layer, Role::feed_forward_norm, &DecoderEmitter::feed_forward);
      program_.end_segment();
    }
    Tensor hidden = normalised_stream(model_.weight(Role::final_norm).values);
    program_.end_segment();
    return hidden;
  }

 private:
  using Body = Tensor (DecoderEmitter::*)(int layer, const Tensor& x);

  void block(int layer, Role norm, Body body) {
    const Tensor& gain = model_.weight(norm, layer).values;
    if (spec_.layers[layer].norm_placement == NormPlacement::pre) {
      const Tensor x = normalised_stream(gain);
      pending_ = (this->*body)(layer, x);
    } else {
      const Tensor x = stream();
      const Tensor y = (this->*body)(layer, x);
      residual_ =
          program_.emit(Norm{.x = y, .gain = gain, .add_after = x, .out = activations(x.cols), .eps = eps()})
              .out;
    }
  }

  Tensor attention(int layer, const Tensor& x) {
    const AttentionSpec& spec = spec_.layers[layer].attention;
    const Heads heads = heads_of(spec);
    const Tensor cache = cache_ != nullptr ? cache_->layer(layer) : Tensor{};
    const auto gain = [&](Role role) {
      return spec.qk_norm == QkNorm::none ? Tensor{} : model_.weight(role, layer).values;
    };

    const Tensor qkv = linear(x, Role::qkv, layer);
    const QkvPrepare prepared =
        program_.emit(QkvPrepare{.qkv = qkv,
                                 .q_gain = gain(Role::q_norm),
                                 .k_gain = gain(Role::k_norm),
                                 .positions = batch_.positions,
                                 .rotary = model_.rotary_table(layer),
                                 .slots = batch_.slots,
                                 .cache = cache,
                                 .out = activations(cache ? heads.q_width() : qkv.cols),
                                 .heads = heads,
                                 .eps = eps()});
    const Attention mixed = program_.emit(Attention{
        .qkv = prepared.out,
        .tiles = batch_.tiles,
        .tile_count = batch_.tile_count,
        .cache = cache,
        .page_table = batch_.page_table,
        .out = activations(heads.q_width()),
        .log_sums = model_.format().trainable ? program_.temporary(wide_type(x.dtype), x.rows, heads.query)
                                              : Tensor{},
        .heads = heads,
        .scale = static_cast<float>(1 / std::sqrt(spec.head_dim))});
    return linear(mixed.out, Role::attention_out, layer);
  }

  Tensor feed_forward(int layer, const Tensor& x) {
    const Tensor gate_up = linear(x, Role::gate_up, layer);
    return linear(program_.emit(Glu{gate_up, activations(gate_up.cols / 2)}).out, Role::down, layer);
  }

  // norm(residual_ + pending_), which also settles the sum.
  Tensor normalised_stream(const Tensor& gain) {
    const Tensor addend = std::exchange(pending_, {});
    const Norm norm = program_.emit(Norm{.x = residual_,
                                         .gain = gain,
                                         .add_before = addend,
                                         .sum = addend ? activations(spec_.hidden) : Tensor{},
                                         .out = activations(spec_.hidden),
                                         .eps = eps()});
    if (addend) residual_ = norm.sum;
    return norm.out;
  }

  // residual_ + pending_, where no norm follows to absorb the addition.
  Tensor stream() {
    if (const Tensor addend = std::exchange(pending_, {})) {
      residual_ = program_.emit(Add{residual_, addend, activations(spec_.hidden)}).out;
    }
    return residual_;
  }

  Tensor linear(const Tensor& x, Role role, int layer) {
    return emit_linear(program_, model_, x, model_.weight(role, layer));
  }

  Tensor activations(int64_t width) {
    return program_.temporary(model_.format().activations, batch_.rows(), width);
  }
  float eps() const { return static_cast<float>(spec_.norm_eps); }

  Program& program_;
  const Model& model_;
  const ModelSpec& spec_;
  const BatchInputs& batch_;
  const KvCache* cache_;

  // The residual stream is residual_ + pending_: a block's output waits for the next norm to add it in
  // passing.
  Tensor residual_;
  Tensor pending_;
};

}  // namespace

Tensor emit_decoder(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache) {
  return DecoderEmitter(program, model, batch, cache).emit();
}

Tensor emit_linear(Program& program, const Model& model, const Tensor& x, const Weight& weight) {
  Linear linear{.x = x, .weight = weight.values, .weight_scales = weight.scales};
  if (weight.scales && model.backend().info().fp8_products) {
    const Quantize quantized = program.emit(
        Quantize{x, program.temporary(DType::fp8, x.rows, x.cols), program.temporary(DType::f32, x.rows, 1)});
    linear.x = quantized.out;
    linear.x_scales = quantized.scales;
  }
  linear.out = program.temporary(x.dtype, x.rows, weight.values.rows);
  return program.emit(linear).out;
}

}  // namespace tonic
