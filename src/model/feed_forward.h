#pragma once

// The blocks that take each token by itself: dense networks and experts.

#include "model/emitter.h"

namespace tonic {

class FeedForwardEmitter : Emitter {
 public:
  using Emitter::Emitter;

  // `x` is the block's input, and `residual` is that before its norm.
  Tensor emit(int layer, const Tensor& x, const Tensor& residual);

 private:
  Tensor experts(int layer, const Tensor& for_router, const Tensor& x);

  // One dense network, or with offsets one for each expert.
  Tensor perceptron(int layer, const Tensor& x, Role gate_up, Role down, const Tensor& offsets = {});
};

GluShape glu_of(const FeedForwardSpec& spec);

}  // namespace tonic
