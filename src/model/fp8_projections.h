#pragma once

#include "model/model.h"
#include "program/program.h"

namespace tonic {

// Emits the layers' projections as FP8 training computes them: the input and the weight are cast afresh in
// each pass, so the model's weights stay as they are.
class Fp8Projections {
 public:
  // The pool holds every Cast::guess. They need not be saved.
  Fp8Projections(Pool& pool, const Model& model);

  // Experts, and matrices whose sides do not suit FP8, stay in the activations' dtype.
  static bool takes(const Parameter& parameter);
  bool takes(Role role, int layer) const;

  // With `glu`, projects the Glu of x.
  Tensor emit(Program& program, const Tensor& x, Role role, int layer,
              std::optional<GluShape> glu = {}) const;

 private:
  const Model& model_;
  Tensor guesses_;  // A row for each parameter: of its input, of itself and of its output's gradient.
};

}  // namespace tonic
