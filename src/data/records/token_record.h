#pragma once

// Records that hold token ids, as a collator or TRL has prepared them.

#include <cstdint>
#include <vector>

#include "data/records/record.h"

namespace tonic {

// Each but the ids may be empty.
struct TokenColumns {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // As in transformers: for each place the id to predict there, or negative.
  std::vector<int32_t> attention_mask;
  std::vector<std::vector<int32_t>> loss_masks;
};

// Leaves out the padding, and trains what every mask allows. All the columns are equally long.
Record token_record(TokenColumns columns);

}  // namespace tonic
