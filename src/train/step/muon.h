#pragma once

#include <vector>

#include "program/program.h"

namespace tonic {

// One matrix that Muon updates, with its state as MuonDirection and MuonUpdate take it.
struct MuonMatrix {
  Tensor gradient;
  Tensor momentum;
  Tensor master;
  Tensor weight;
  bool decays;
  int64_t first_draw = 0;
};

// Emits a step of Muon. Matrices of one shape are orthogonalised in stacks, since one alone is too little
// work for a GPU.
void emit_muon(Program& program, const std::vector<MuonMatrix>& matrices, const Tensor& controls,
               const Tensor& gradient_norm);

}  // namespace tonic
