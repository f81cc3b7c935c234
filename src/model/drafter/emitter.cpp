#include "model/drafter/emitter.h"

#include "model/feed_forward.h"

namespace tonic {

Taps taps_for(const ModelSpec& drafter, const ModelSpec& target) {
  return Taps(drafter.drafter ? drafter.drafter->taps_in(static_cast<int>(target.layers.size()))
                              : std::vector<int>());
}

Tensor DrafterEmitter::joined(const Tensor& a, const Tensor& b) {
  return spliced(a, {.width = static_cast<int32_t>(a.cols)}, b, {.width = static_cast<int32_t>(b.cols)});
}

Tensor DrafterEmitter::normalised_if_asked(const Tensor& x, int tap) {
  return model_.values(Role::state_norm, tap) ? normalised(x, Role::state_norm, tap) : x;
}

Tensor DrafterEmitter::joined_states(std::span<const Tensor> states) {
  Tensor all = normalised_if_asked(states.front(), 0);
  for (int tap = 1; tap < std::ssize(states); ++tap) all = joined(all, normalised_if_asked(states[tap], tap));
  return all;
}

Tensor DrafterEmitter::features(std::span<const Tensor> states) {
  if (std::holds_alternative<MtpDrafting>(drafter_.kind)) return states.front();
  const Tensor projected =
      project(normalised_if_asked(joined_states(states), kNoLayer), Role::feature_projection, kNoLayer);
  return drafter_.block() != nullptr ? normalised(projected, Role::feature_norm, kNoLayer) : projected;
}

Tensor DrafterEmitter::embedding(const BatchInputs& batch) {
  return emit_embedding(program_, drafter_.has_embedding ? model_ : target_, batch);
}

DrafterEmitter::Start DrafterEmitter::chain_start(const Tensor& features, const Tensor& embedded) {
  const Tensor normed = normalised(features, Role::feature_norm, kNoLayer);
  if (const EagleDrafting* eagle = drafter_.eagle()) {
    return {eagle->norm_before_residual ? normed : features,
            joined(normalised(embedded, Role::attention_norm, 0), normed)};
  }
  return {project(joined(normalised(embedded, Role::token_norm, kNoLayer), normed), Role::feature_projection,
                  kNoLayer)};
}

Tensor DrafterEmitter::attention_input(int layer, const Start& start) {
  return layer == 0 && start.first_input ? start.first_input
                                         : normalised(start.residual, Role::attention_norm, layer);
}

DrafterEmitter::Result DrafterEmitter::layers(Start start, const Attender& attend) {
  Tensor& residual = start.residual;
  for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
    const Tensor mixed = attend(layer, attention_input(layer, start));
    residual = sum(residual, project(mixed, Role::attention_out, layer));
    const Tensor x = normalised(residual, Role::feed_forward_norm, layer);
    residual = sum(residual, FeedForwardEmitter(program_, model_).emit(layer, x, residual));
    program_.end_segment();
  }
  return {residual, normalised(residual, Role::final_norm, kNoLayer)};
}

Tensor DrafterEmitter::logits(const Tensor& hidden) {
  if (drafter_.has_head) return project(hidden, Role::head, kNoLayer);
  const Logits own = emit_logits(program_, target_, scaled(hidden, target_.spec().logit_scale));
  return emit_whole_logits(program_, target_.format().tensor_parallel, own.values, target_.spec().vocabulary);
}

Tensor DrafterEmitter::markov_embedding(const Tensor& previous_tokens, const Tensor& order) {
  const Gather gather{model_.weight(Role::markov_embedding).values, previous_tokens, order,
                      activations(previous_tokens.rows, drafter_.block()->markov_rank)};
  return program_.emit(gather).out;
}

Tensor DrafterEmitter::with_markov_term(const Tensor& logits, const Tensor& embedded) {
  return sum(logits, project(embedded, Role::markov_head, kNoLayer));
}

}  // namespace tonic
