#pragma once

#include <vector>

#include "data/token_stream.h"
#include "train/report/progress.h"
#include "train/run/data_parallel.h"
#include "train/run/samples.h"

namespace tonic {

// Looks at the model now and then: its loss on held-out data, and samples. Neither changes the run.
class Monitor {
 public:
  // All three outlive it.
  Monitor(const TrainingJob& job, const TokenStream& stream, DataParallel& replicas);

  // Where nothing is held out, samples start from the first rows that are offered here.
  void offer_prompts(std::span<const Row> rows);

  // Adds its findings to the record, and shows them.
  void evaluate(StepRecord& record, Progress& progress);

 private:
  void score(StepRecord& record, Progress& progress);
  void sample(StepRecord& record, Progress& progress);

  const TrainingJob& job_;
  const TokenStream& stream_;
  DataParallel& replicas_;
  std::vector<Prompt> prompts_;
};

}  // namespace tonic
