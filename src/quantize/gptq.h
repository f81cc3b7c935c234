#pragma once

// Rounding that corrects its own errors (GPTQ, in the form that is also called LDLQ).
//
// If H is the sum of x x' over a projection's inputs, an error e in a row of its weights costs e' H e in its
// outputs. With the Cholesky factor H = L L', that is the sum over j of (L[j][j] e[j] + sum over i > j of
// L[i][j] e[i])^2. So the columns are rounded from last to first, each to the code that cancels most of what
// the later ones have left. They are put in the order of H's diagonal, which gives the heaviest the most
// help.
//
// All of this goes by bands of 128 columns. What bands pass to each other is a GEMM, and nearly all of the
// work, so the device does it. The host does what lies within a band.

#include <memory>
#include <span>
#include <vector>

#include "checkpoint/quantized/grid.h"
#include "core/thread_pool.h"
#include "ops/pool.h"

namespace tonic {

class ErrorFeedback {
 public:
  // Corrects nothing, and weighs the columns alike.
  explicit ErrorFeedback(int64_t cols) : importance_(cols, 1) {}

  // `hessian` is [cols, cols]. Its diagonal is taken to be larger by the share `damping`, since few tokens
  // show correlations that are not there. The back end outlives this.
  ErrorFeedback(Backend& backend, ThreadPool& threads, const float* hessian, int64_t cols, float damping);

  // What an error costs in each column, once the others have corrected it.
  std::span<const float> importance() const { return importance_; }

  // Sets the codes of some rows, from `first_row` on, of a matrix whose factors have been chosen.
  void round(ThreadPool& threads, std::span<const float> values, const Grid& grid, int64_t first_row,
             GridMatrix& matrix) const;

 private:
  // Some consecutive rows of L, for H scaled to a diagonal of ones so that single precision is enough.
  struct Band {
    int64_t first;
    int64_t size;
    Tensor left;                // The columns before `first`, on the device.
    std::vector<float> square;  // The rest, transposed.

    float diagonal(int64_t i) const { return square[i * (size + 1)]; }
  };

  bool factor(ThreadPool& threads, const float* hessian, float damping);

  Backend* backend_ = nullptr;
  std::vector<int64_t> order_;  // The column at each place.
  std::vector<float> norms_;    // By which each place is scaled.
  std::vector<float> importance_;
  std::unique_ptr<Pool> pool_;
  std::vector<Band> bands_;
};

}  // namespace tonic
