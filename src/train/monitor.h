#pragma once

#include <vector>

#include "data/token_stream.h"
#include "train/progress.h"
#include "train/samples.h"
#include "train/team.h"

namespace tonic {

// Looks at the model now and then: its loss on held-out data, and samples. Neither changes the run.
class Monitor {
 public:
  // All three outlive it.
  Monitor(const TrainingJob& job, const TokenStream& stream, Team& team);

  // Where nothing is held out, samples start from the first rows that are offered here.
  void offer_prompts(std::span<const Row> rows);

  // Adds its findings to the record, and shows them.
  void evaluate(StepRecord& record, Progress& progress);

 private:
  void score(StepRecord& record, Progress& progress);
  void sample(StepRecord& record, Progress& progress);

  const TrainingJob& job_;
  const TokenStream& stream_;
  Team& team_;
  std::vector<Prompt> prompts_;
};

}  // namespace tonic
