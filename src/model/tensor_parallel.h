#pragma once

// Tensor parallelism, for serving. Each rank holds some of the attention heads, some of every feed-forward
// network's width, experts included, and some of an untied head's rows. A block's output is then a partial
// sum, and the ranks add theirs up. Everything else is whole on every rank.
//
// `ranks` may be null throughout: there is then one rank, which holds everything and emits nothing.

#include "model/cut.h"
#include "ops/communicator.h"
#include "program/program.h"
#include "spec/parameters.h"

namespace tonic {

// Throws unless the model can be divided among this many ranks.
void require_divisible(const ModelSpec& spec, int ranks);

// The spec with this rank's heads and widths.
ModelSpec rank_spec(ModelSpec spec, const Communicator* ranks);

// `spec` is the whole model's. Where there are fewer KV heads than ranks, several hold the same one.
Cut rank_cut(const ModelSpec& spec, const Parameter& parameter, const Communicator* ranks);

// The sum of every rank's x. Its order depends on the number of ranks alone, as the numerics contract needs.
Tensor emit_rank_sum(Program& program, Communicator* ranks, const Tensor& x);

// Logits over the whole vocabulary, from those of this rank's rows of the head.
Tensor emit_whole_logits(Program& program, Communicator* ranks, const Tensor& logits, int64_t vocabulary);

// A norm over the whole projection needs the other ranks' heads. This emits it ahead of the op, and takes the
// gains from the op. Any other op is left alone.
void emit_shared_qk_norm(Program& program, Communicator* ranks, QkvPrepare& op);

}  // namespace tonic
