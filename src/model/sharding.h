#pragma once

// Data parallelism, for training. Every rank runs the whole model on its own sequences, and owns some rows of
// each tensor. ZeRO's stages say what only the owner keeps:
//
//   0  nothing: every rank owns everything
//   1  the masters and the moments
//   2  also the sum of the gradients
//   3  also the weights, which the others all-gather a layer at a time

#include <span>
#include <vector>

#include "model/adapter/lora.h"
#include "ops/communicator.h"
#include "program/program.h"

namespace tonic {

class Model;

struct Sharding {
  static constexpr int kLastStage = 3;

  Communicator* ranks = nullptr;  // Without any, the stage is 0.
  int stage = 0;
  bool whole_matrices = false;  // No projection's matrix is split between owners, as Muon needs.
};

// Who owns which rows of a tensor.
struct RowShare {
  std::vector<int64_t> bounds;  // As in Collective. Empty in stage 0.
  int64_t first;                // This rank's.
  int64_t rows;

  // Absent if this rank has no rows.
  Tensor of(const Tensor& whole) const { return rows > 0 ? whole.slice(first, rows) : Tensor{}; }
};

// Divides each tensor evenly if it can, and otherwise gives its pieces to the ranks that own least so far.
std::vector<RowShare> share_rows(const ParameterTable& table, std::span<const TrainedTensor> tensors,
                                 const Sharding& sharding);

// Appends the start of an exchange, and returns the op that will finish it.
Collective emit_start(Program& program, Collective exchange);

// Every rank's x, one above the other.
Tensor emit_stacked(Program& program, Communicator& ranks, const Tensor& x);

// In stage 3, rewrites a program to gather each layer's weights while the layer before it runs, into
// temporaries. Otherwise it changes nothing.
Program all_gather_weights(const Model& model, Program program);

}  // namespace tonic
