#pragma once

#include <functional>
#include <span>

#include "program/executable.h"
#include "train/loss_batch.h"

namespace tonic {

struct Score {
  int64_t targets = 0;
  double nats = 0;

  double loss() const { return nats / static_cast<double>(targets); }
};

// Log-probabilities of documents, from the trainer's forward pass.
class Scorer {
 public:
  // Receives a document, and the log-probability of each of its tokens but the first.
  using Visit = std::function<void(Document, std::span<const float>)>;

  // A document with more than `window` targets is cut into windows that each start afresh. A batch has `rows`
  // tokens, at least a window.
  Scorer(Pool& pool, const Model& model, int64_t window, int64_t rows);

  // The caller gives it an arena.
  Executable& executable() { return executable_; }

  // Counts the targets that are trained, and appends a log-probability for each of all to `logprobs`, if
  // given. No excerpt is longer than a batch.
  Score score(std::span<const Excerpt> excerpts, std::vector<float>* logprobs = nullptr);

  // Visits the documents in order.
  Score score(std::span<const Document> documents, const Visit& visit = {});

 private:
  void append_logprobs(std::span<const Excerpt> excerpts, int64_t targets, std::vector<float>& logprobs);

  Backend& backend_;
  int64_t window_;
  LossBatch batch_;
  Executable executable_;
};

}  // namespace tonic
