#pragma once

// The decoder with the heads that score text and train on it. serving.h has the third.

#include <span>

#include "model/batch.h"
#include "model/drafter/training.h"
#include "model/fp8_training.h"
#include "model/model.h"
#include "program/backward.h"

namespace tonic {

// A model whose distribution takes the place of the targets.
struct TeacherHead {
  const Model* model = nullptr;
  float beta = 1;  // As in divergence_term().
  Tensor hidden;   // Its decoder's result for the same batch.
};

struct LossHead {
  Tensor targets;   // i32 [rows, 1]; negative where a row has none.
  Tensor logprobs;  // wide [rows, 1]: each target's, or zero. With a teacher, minus the divergence from it.

  // The logits of the whole batch never exist at once: rows are taken in chunks of at most this many logits.
  int64_t chunk_logits = int64_t{1} << 29;

  // Optional i32 [1, experts], for a batch that is only part of a step: the routes to each expert over the
  // whole step, which the balancing loss then uses in place of this batch's.
  Tensor route_counts;

  // The weight of each target's squared log-sum-exp in what is differentiated.
  float z_loss = 0;

  float temperature = 1;  // Divides the logits.
  TeacherHead teacher;
  BlockInputs blocks;    // For a drafter, whose teacher is its target. The head's rows are then the blocks'.
  bool balances = true;  // Wherever balances_experts().

  // Optional, like `logprobs`: the model's own, as the engine reports them, whatever the temperature and the
  // teacher.
  Tensor own_logprobs;
};

// Leaves the decoder's result in `hidden`.
Program hidden_state_program(const Model& model, const BatchInputs& batch, const Tensor& hidden);

Program scoring_program(const Model& model, const BatchInputs& batch, const LossHead& head);

// Whether training spreads tokens over the experts. LoRA leaves the routers alone.
bool balances_experts(const Model& model);

// Makes one rank's counts of routes those of all the ranks.
void emit_route_sum(Program& program, const Model& model, const Tensor& counts);

// Adds the batch's routes to head.route_counts.
Program route_counting_program(const Model& model, const BatchInputs& batch, const LossHead& head,
                               const Fp8Training* fp8 = nullptr);

// Also adds the gradient of (any balancing loss - logprob) x scale, over the targets, to `gradients`, which
// has a wide or a bf16 tensor for each of model.trained(). `scale` is wide [1, 1]. Without balancing it may
// be [rows, 1], a weight for each target.
Program gradient_program(const Model& model, const BatchInputs& batch, const LossHead& head,
                         const Tensor& scale, std::span<const Tensor> gradients, Recompute recompute,
                         const Fp8Training* fp8 = nullptr);

}  // namespace tonic
