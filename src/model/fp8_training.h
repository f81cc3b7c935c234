#pragma once

#include "model/model.h"
#include "program/program.h"

namespace tonic {

// FP8 training, as a rewrite of a finished bf16 pass. The GEMMs of the layers' projections, forward and
// backward, get operands that are cast afresh in each pass, so the model's weights stay as they are.
class Fp8Training {
 public:
  // The pool holds every Cast::guess. They need not be saved.
  Fp8Training(Pool& pool, const Model& model);

  // Experts, and matrices whose sides do not suit FP8, stay in the activations' dtype.
  static bool takes(const Parameter& parameter);

  // It leaves ops for drop_unused_ops() to remove.
  void rewrite(Program& program) const;

 private:
  const Model& model_;
  Tensor guesses_;  // A row for each parameter: of its input, of itself and of its output's gradient.
};

}  // namespace tonic
