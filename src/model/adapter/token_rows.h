#pragma once

// Training a few tokens' rows of the embedding or the head, while the rest stays frozen.
//
// The optimizer updates a small tensor of those rows, which is then copied into the table. So the forward
// pass reads the table as ever. The backward pass never forms the whole table's gradient: a selector, which
// has a column for each of the tokens with a one in that token's row, picks out their share.

#include "model/model.h"
#include "program/program.h"

namespace tonic {

// Rewrites each op that adds to `stand_in`, the gradient of the whole table, to add to that of its rows.
void narrow_to_token_rows(Program& program, const TokenRows& rows, const Tensor& stand_in,
                          const Tensor& gradient);

// Appends the copies into the tables, or into this rank's shards of them.
Program placing_token_rows(const Model& model, Program update);

}  // namespace tonic
