#pragma once

// Small drivers that take documents through each of the decoder's programs.

#include <vector>

#include "model/passes.h"
#include "model/serving.h"
#include "program/executable.h"

namespace tonic {

using Documents = std::vector<std::vector<int32_t>>;

Documents random_documents(const std::vector<int>& lengths, int64_t vocabulary);

// Allocates the model and fills it, gains included, with values that bf16 holds exactly.
void fill_randomly(Model& model);

struct Scores {
  std::vector<double> logprobs;  // Of every token but each document's first, in order.
  std::vector<std::vector<double>> gradients;
};

struct ScoringOptions {
  bool gradients = false;
  Recompute recompute = Recompute::none;
  BufferReuse reuse = BufferReuse::on;
  int64_t padding = 0;
  int64_t chunk_logits = LossHead{}.chunk_logits;
};

// The trainer's forward pass, and its backward pass if asked, on the documents packed into one batch.
Scores score(const Model& model, const Documents& documents, const ScoringOptions& options = {});

// The same log-probabilities from the server's program. Each step extends every unfinished document by a
// random number of tokens, up to `longest_chunk`.
std::vector<double> serve(const Model& model, const Documents& documents, int longest_chunk, bool as_graphs);

}  // namespace tonic
