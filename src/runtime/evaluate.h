#pragma once

// Scoring documents with the trainer's forward pass.

#include <cmath>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "data/data_spec.h"
#include "data/records/examples.h"
#include "runtime/model_source.h"

namespace tonic {

struct EvalOptions {
  DataSpec data{.use = DataUse::evaluation};
  std::string chat_template;  // A file.
  int64_t limit = 0;          // Zero means every document.
  int64_t seq_len = 0;        // Zero means the model's context.
  DeviceOptions device;
};

struct Evaluation {
  int64_t tokens = 0;
  double nats = 0;
  int64_t text_bytes = 0;              // Zero without a tokenizer.
  std::vector<std::string> summaries;  // Of the sources.

  double loss() const { return nats / static_cast<double>(tokens); }
  double perplexity() const { return std::exp(loss()); }
};

// Receives the log-probability of each of an example's tokens after the first.
using LogprobSink = std::function<void(const Example&, std::span<const float> logprobs)>;

// Scores the tokens that training would, or with a sink every token.
Evaluation evaluate(const ModelSource& source, const EvalOptions& options, const LogprobSink& sink = {});

struct ModelComparison {
  Evaluation model;
  Evaluation reference;
  double divergence;  // KL(reference || model), in nats a token.
  double top1_agreement;
};

ModelComparison compare(const ModelSource& source, const ModelSource& reference, const EvalOptions& options);

// The same on text that is in tokens already, in windows that both models can take.
ModelComparison compare(const ModelSource& source, const ModelSource& reference,
                        std::span<const Excerpt> windows, const DeviceOptions& device);

}  // namespace tonic
