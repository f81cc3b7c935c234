#pragma once

#include <vector>

#include "engine/request.h"
#include "model/batch.h"

namespace tonic {

// One pass through the model. Its rows are the pieces' tokens laid end to end.
struct Step {
  std::vector<Piece> pieces;
  int64_t rows = 0;

  // For each token wanted: the row that predicts it, and how to choose it.
  std::vector<int32_t> output_rows;
  std::vector<SamplingControls> controls;

  // The inputs of AdjustLogits, with an adjustment for each output. All are empty if no output needs the op.
  std::vector<LogitControls> adjustments;
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;

  // Keeps the memory.
  void clear() {
    rows = 0;
    [](auto&... lists) { (lists.clear(), ...); }(pieces, output_rows, controls, adjustments, edits, masks);
  }
};

// Whatever computes steps: ModelRunner, or a stand-in under test.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual const Limits& limits() const = 0;

  // Adds the pieces to the KV cache and returns a token for each output.
  virtual std::vector<Token> run(const Step& step) = 0;
};

}  // namespace tonic
