#pragma once

// The parts of a drafter that has a DrafterSpec, which serving and training put together in their own ways.

#include <functional>
#include <span>

#include "model/emitter.h"

namespace tonic {

class DrafterEmitter : protected Emitter {
 public:
  // Gives a layer's attention, short of its output projection, for the layer's normalised input.
  using Attender = std::function<Tensor(int layer, const Tensor& x)>;

  // Where the layers start. Unless `first_input` is given, the first attends from its own norm of `residual`.
  struct Start {
    Tensor residual;
    Tensor first_input;
  };

  struct Result {
    Tensor residual;
    Tensor hidden;  // After the final norm.
  };

  DrafterEmitter(Program& program, const Model& drafter, const Model& target)
      : Emitter(program, drafter), target_(target) {}

  Tensor joined_states(std::span<const Tensor> states);
  Tensor features(std::span<const Tensor> states);
  Tensor embedding(const BatchInputs& batch);

  // For EAGLE and MTP, from each row's features and the embedding of the token after it.
  Start chain_start(const Tensor& features, const Tensor& embedded);

  Tensor attention_input(int layer, const Start& start);
  Result layers(Start start, const Attender& attend);

  // Over the rows of its head, before any Markov term.
  Tensor logits(const Tensor& hidden);
  Tensor markov_embedding(const Tensor& previous_tokens, const Tensor& order = {});
  Tensor with_markov_term(const Tensor& logits, const Tensor& embedded);

 protected:
  Tensor joined(const Tensor& a, const Tensor& b);

 private:
  Tensor normalised_if_asked(const Tensor& x, int tap);

  const Model& target_;
  const DrafterSpec& drafter_ = *spec_.drafter;
};

// The target's states that a drafter reads.
Taps taps_for(const ModelSpec& drafter, const ModelSpec& target);

}  // namespace tonic
