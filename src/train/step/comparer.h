#pragma once

// How far one model's predictions lie from another's.

#include <memory>
#include <span>

#include "core/thread_pool.h"
#include "data/excerpt.h"
#include "model/model.h"

namespace tonic {

// Sums over the trained targets.
struct Comparison {
  int64_t targets = 0;
  double nats = 0;
  double reference_nats = 0;
  double divergence = 0;   // KL(reference || model), in nats.
  int64_t agreements = 0;  // Where both find the same token likeliest.

  void operator+=(const Comparison& other);
};

// Each model runs the trainer's forward pass on its own device. Their logits meet on the host, a few hundred
// rows at a time, so the two may differ in everything but their tokens.
class Comparer {
 public:
  // Both are allocated, and outlive it. A batch has `rows` tokens.
  Comparer(const Model& model, const Model& reference, int64_t rows);
  ~Comparer();

  int64_t rows() const { return rows_; }

  // Of device memory, which is not taken until then.
  int64_t bytes() const;
  void allocate();

  // No excerpt is longer than a batch.
  Comparison compare(std::span<const Excerpt> excerpts);

 private:
  class Side;

  Comparison compare_batch(std::span<const Excerpt> batch);

  int64_t rows_;
  std::unique_ptr<Side> model_;
  std::unique_ptr<Side> reference_;
  ThreadPool workers_;
};

}  // namespace tonic
