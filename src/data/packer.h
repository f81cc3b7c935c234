#pragma once

// From documents to the sequences that a model sees. A document of n tokens has n - 1 targets.

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "data/corpus.h"
#include "data/excerpt.h"

namespace tonic {

// A document in order, as excerpts of at most `max_length` tokens, for evaluation.
std::vector<Excerpt> cut_into_excerpts(Document document, int64_t max_length);

struct Split {
  std::vector<Document> train;
  std::vector<Document> held_out;
};

// Sets aside at most `targets` targets, chosen from all over the corpus and the same on every call. It takes
// whole documents, and stretches of those that are too long for that. From a tiny corpus it may take nothing.
Split hold_out(std::span<const Document> documents, int64_t targets);

// Each epoch lays the documents end to end in a new order, straight after the epoch before. That stream is
// cut into rows, so nothing is padded or dropped, and the rows that start in an epoch are dealt in a new
// order too. Thus with `batch_size` documents of `seq_len` + 1 tokens, every batch is the whole corpus, a
// document a row.
class Packer {
 public:
  Packer(std::vector<Document> documents, int64_t batch_size, int64_t seq_len, uint64_t seed);

  // The `batch_size` rows of a step, counted from 0. They depend on no earlier call.
  std::vector<Row> batch(int64_t step);

  int64_t targets_per_epoch() const { return targets_; }

 private:
  struct Epoch {
    std::vector<int64_t> documents;
    std::vector<int64_t> ends;  // targets up to and including each of `documents`
    std::vector<int64_t> rows;
  };

  const Epoch& epoch(int64_t number);
  int64_t first_row(int64_t epoch_number) const;
  Row row(int64_t index);

  std::vector<Document> documents_;
  int64_t batch_size_;
  int64_t seq_len_;
  uint64_t seed_;
  int64_t targets_ = 0;
  std::map<int64_t, Epoch> recent_epochs_;
};

}  // namespace tonic
