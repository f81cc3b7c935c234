#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "data/corpus.h"
#include "train/settings.h"

namespace tonic {

struct TrainingJob {
  ModelConfig model;
  Settings settings;
  DType dtype = DType::bf16;

  // The weights to start from. Without them, weights start at random.
  const Checkpoint* base = nullptr;

  // With neither this nor a base, a tokenizer is trained on the sources.
  std::optional<Tokenizer> tokenizer;

  std::vector<std::string> sources;
  Path folder;
};

struct TrainingOutcome {
  int64_t steps_done;
  int stop_signal;  // The signal that ended the run early, or zero.
  double unigram_entropy;
  std::optional<double> held_out_loss;  // The last that was measured.
};

// Starts the job, or resumes it from the newest checkpoint in its folder, and reports on standard error.
// Whatever is wrong with the job is refused before the folder changes.
TrainingOutcome run_training(Backend& backend, TrainingJob job);

// In nats: the loss on these documents of a model that knows only how common each target is.
double unigram_entropy(std::span<const Document> documents, int64_t vocabulary);

}  // namespace tonic
