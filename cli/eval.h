#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "data/data_spec.h"
#include "device_flags.h"

namespace tonic {

class ModelSource;

struct EvalOptions {
  std::string model;
  std::string against;  // A model to compare it with.
  bool allow_preset = false;
  DataSpec data{.use = DataUse::evaluation};
  std::string chat_template;  // A file.
  int64_t limit = 0;          // Zero means every document.
  int64_t seq_len = 0;        // Zero means the model's context.
  bool json = false;
  bool logprobs = false;
  DeviceFlags device;
};

struct Evaluation {
  int64_t tokens = 0;
  double nats = 0;
  int64_t text_bytes = 0;              // Zero without a tokenizer.
  std::vector<std::string> summaries;  // Of the sources.

  double loss() const { return nats / static_cast<double>(tokens); }
  double perplexity() const { return std::exp(loss()); }
};

// Scores `source`, which stands for the options' model. It prints only their log-probabilities, if asked to.
Evaluation evaluate(const ModelSource& source, const EvalOptions& options);

void run_eval(const EvalOptions& options);

}  // namespace tonic
