#pragma once

// GPT-2's table of tokens has columns in which all rows are nearly equal. As the head, it adds about -100 to
// every logit, where bf16 has steps of 0.5, and rounding those columns to bf16 loses most of what tells
// tokens apart.
//
// Taking the mean row from that table and adding it to the table of positions changes no probability: the
// first layer sees the same sums, and each token's logits all move by one amount.

#include <optional>

#include "checkpoint/row_blocks.h"
#include "model/model.h"

namespace tonic {

// Reads the same weights with the mean so moved. Nothing, unless the model would gain by that, which it does
// not once it has been moved.
std::optional<RowReader> with_centered_tables(const ModelSpec& spec, const RowReader& read_rows);

// Likewise, but only for a model whose format calls for it.
std::optional<RowReader> with_centered_tables(const Model& model, const RowReader& read_rows);

// Replaces those two tables in a loaded model.
void center_tables(Model& model, const RowReader& read_rows);

}  // namespace tonic
