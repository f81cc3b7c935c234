#pragma once

// Rounding that corrects its own errors (GPTQ, in the form that is also called LDLQ).
//
// If H is the sum of x x' over a projection's inputs, an error e in a row of its weights costs e' H e in its
// outputs. With the Cholesky factor H = L L', that is the sum over j of (L[j][j] e[j] + sum over i > j of
// L[i][j] e[i])^2. So the columns are rounded from last to first, each to the code that cancels most of what
// the later ones have left. They are put in the order of H's diagonal, which gives the heaviest the most
// help.

#include <span>
#include <vector>

#include "checkpoint/quantized/grid.h"
#include "quantize/host_matrices.h"

namespace tonic {

class ErrorFeedback {
 public:
  // Corrects nothing, and weighs the columns alike.
  explicit ErrorFeedback(int64_t cols) : importance_(cols, 1) {}

  // `hessian` is [cols, cols]. Its diagonal is taken to be larger by the share `damping`, since few tokens
  // show correlations that are not there.
  ErrorFeedback(HostAlgebra& algebra, const float* hessian, int64_t cols, float damping);

  // What an error costs in each column, once the others have corrected it.
  std::span<const float> importance() const { return importance_; }

  // Sets the codes of some rows, from `first_row` on, of a matrix whose factors have been chosen.
  void round(HostAlgebra& algebra, const HostMatrix& values, const Grid& grid, int64_t first_row,
             GridMatrix& matrix) const;

 private:
  bool factor(HostAlgebra& algebra, const float* hessian, float damping);

  std::vector<int64_t> order_;  // The column at each place.
  std::vector<float> importance_;

  // A band has some consecutive rows of L as far as the diagonal, with each column divided by its first
  // entry.
  std::vector<HostMatrix> bands_;
};

}  // namespace tonic
