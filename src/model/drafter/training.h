#pragma once

// A block drafter's forward pass in training. Its blocks are cut from sequences that its target has written.
// Each sees what it would in serving: the features of the positions before its anchor, and its own rows.
//
// Every block gets a copy of the keys and values within its window, so that plain attention serves. The
// drafter's layers must therefore all have the same window, and be causal.

#include <span>
#include <vector>

#include "model/batch.h"
#include "model/model.h"
#include "program/program.h"

namespace tonic {

// The blocks of a batch, with as many rows between them as the batch has, or a few less.
struct BlockInputs {
  Tensor states;  // For each row of the batch: the target's, side by side.

  // For each row of the blocks.
  Tensor source_rows;  // The row of the batch that predicts the same token.
  Tensor tokens;
  Tensor positions;
  Tensor previous;  // The token before the one that it predicts.
  Tensor previous_order;

  // For each block, the rows of the batch within its window. The mask covers the block's own rows too.
  Tensor key_rows;
  Tensor key_order;
  Tensor key_mask;

  Tensor all_tokens;  // Each id in turn.
};

class BlockBatch {
 public:
  BlockBatch(Pool& pool, const Model& drafter, int64_t rows);

  const BlockInputs& inputs() const { return inputs_; }

  // Cuts each piece's targets into blocks, from its first target on. `targets` is negative where a row of the
  // batch has none, and comes back with the targets of the blocks' rows.
  void upload(std::span<const Piece> pieces, std::vector<int32_t>& targets) const;

 private:
  const Model& drafter_;
  BlockInputs inputs_;
};

// Runs the target. It leaves the states in `blocks`, and in `hidden` its final state for each row of the
// blocks.
Program target_states_program(const Model& drafter, const Model& target, const BatchInputs& batch,
                              const BlockInputs& blocks, const Tensor& hidden);

// All of a model but its head. A drafter's logits are `hidden` times `head`, both of which have the target's
// frozen part and then the Markov term's. Any other model has `hidden` alone.
struct Trunk {
  Tensor hidden;
  Tensor head;
  Tensor markov_embeddings;
};

// The drafter has no tables of its own here, and takes the target's as they are.
Trunk emit_blocks(Program& program, const Model& drafter, const Model& target, const BatchInputs& batch,
                  const BlockInputs& blocks);

}  // namespace tonic
