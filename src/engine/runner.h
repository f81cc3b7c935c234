#pragma once

#include <vector>

#include "engine/request.h"
#include "model/batch.h"

namespace tonic {

// One pass through the model. Its rows are the pieces' tokens laid end to end.
struct Step {
  std::vector<Piece> pieces;
  int64_t rows = 0;
  StepKind kind = StepKind::prefill;

  // The step before has not finished, and a piece's chosen_in counts that step's outputs.
  bool is_ahead = false;

  // For each token wanted: the row that predicts it, and how to choose it.
  std::vector<int32_t> output_rows;
  std::vector<SamplingControls> controls;

  // The inputs of AdjustLogits, with an adjustment for each output. All are empty if no output needs the op.
  std::vector<LogitControls> adjustments;
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;

  // Unless zero, this is a step of the drafter, which gives so many tokens for each piece in turn. A piece is
  // then what the model has yet to see of a reply. Its controls are those of its first draft, and its entry
  // in output_rows is the output of the model's last step that gave its newest token.
  int32_t drafts = 0;

  // As a Batch takes them. The outputs keep their order.
  void sort_by_adapter();

  // Keeps the memory.
  void clear() {
    rows = drafts = 0;
    [](auto&... lists) { (lists.clear(), ...); }(pieces, output_rows, controls, adjustments, edits, masks);
  }
};

struct StepOutputs {
  std::vector<Token> tokens;

  // Since the step before it finished. Zero if that took in work that will not recur.
  double seconds = 0;
};

// Whatever computes steps: ModelRunner, or a stand-in under test.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual const Limits& limits() const = 0;

  // Starts adding the pieces to the KV cache. Unless the step is ahead, any unfinished ones are forgotten.
  virtual void start(const Step& step) = 0;

  // Waits for the older of the one or two unfinished steps.
  virtual StepOutputs finish() = 0;
};

}  // namespace tonic
