#pragma once

#include "checkpoint/row_blocks.h"
#include "quantize/gptq.h"
#include "quantize/hessians.h"

namespace tonic {

// Rounds a model's matrices to the grids of a file format, as a Rounder.
class Quantizer {
 public:
  // Without `hessians`, and for an embedding, each weight takes its nearest code. Zero `threads` means one
  // for each core.
  Quantizer(const ModelSpec& spec, RowReader read_rows, Hessians* hessians, int threads);

  // The result has its columns in the file's order.
  GridMatrix round(int parameter, const StoredPart& part, const Grid& grid);

 private:
  void prepare(int parameter, std::span<const int32_t> col_places);

  ParameterTable table_;
  RowReader read_rows_;
  Hessians* hessians_;
  ThreadPool threads_;
  std::vector<float> values_;  // Some rows of the latest part.

  // For each expert of the latest parameter, whose parts all take the same inputs.
  int prepared_ = -1;
  std::vector<ErrorFeedback> feedbacks_;
};

}  // namespace tonic
