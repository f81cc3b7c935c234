#pragma once

// For each matrix that multiplies activations, the sum of x x' over the inputs that some text gives it.

#include <map>
#include <span>
#include <vector>

#include "data/excerpt.h"
#include "model/model.h"

namespace tonic {

// They are summed on the model's device. One pass over the text serves as many matrices as there is memory
// for.
class Hessians {
 public:
  // Both outlive it. The model's weights are plain, or at least take plain activations.
  Hessians(const Model& model, std::span<const Excerpt> text);

  Backend& backend() const { return model_.backend(); }
  int64_t tokens() const { return rows_ * std::ssize(batches_); }

  // A projection's, or an untied head's: [cols, cols] for each expert. Each is asked for once, in order,
  // and lasts until the next is.
  std::span<const float> take(int parameter);

  static bool has(const Parameter& parameter) {
    return parameter.kind == ParameterKind::projection ||
           (parameter.kind == ParameterKind::table && parameter.role == Role::head);
  }

 private:
  void run_pass(int first_parameter);

  const Model& model_;
  int64_t rows_;  // Of each batch, which is full since padding would count as text.
  std::vector<Row> batches_;
  std::unique_ptr<Pool> pool_;  // Of the last pass.
  std::map<int, Tensor> sums_;
  std::vector<float> taken_;
};

}  // namespace tonic
