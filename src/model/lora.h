#pragma once

// Low-rank adaptation: the model's own weights stay as they are, and each projection W acts as
// W + scale * B A, where A and B have a small rank and are all that is trained.
//
// A fused projection has a pair for each of its blocks of rows, such as q, k and v. The As are stacked and
// the Bs lie along a diagonal, so that two products serve them all:
//
//       | Aq |         | Bq  0   0  |
//   A = | Ak |     B = | 0   Bk  0  |
//       | Av |         | 0   0   Bv |

#include <optional>
#include <string>
#include <vector>

#include "spec/parameters.h"

namespace tonic {

struct LoraSpec {
  int64_t rank;
  double alpha;
  bool by_segment = true;  // Otherwise a fused projection is one block.
  bool feed_forward = true;

  double scale() const { return alpha / static_cast<double>(rank); }

  // The rows in each block of a parameter. Empty if it is not adapted.
  std::vector<int64_t> blocks(const Parameter& parameter) const;

  // The rows of its A, and the columns of its B.
  int64_t width(const Parameter& parameter) const { return rank * std::ssize(blocks(parameter)); }

  // Scalars in all the adapters, without the zeros off the diagonals.
  int64_t count(const ParameterTable& table) const;
};

// A tensor that training changes: a parameter, or a factor of its adapter.
struct TrainedTensor {
  enum Kind : uint8_t { whole, lora_a, lora_b };

  int parameter;
  Kind kind;
  std::string name;
  int64_t rows;
  int64_t cols;
};

// Without LoRA these are the table's parameters, and with it each adapter's A and B, in the table's order.
std::vector<TrainedTensor> trained_tensors(const ParameterTable& table, const std::optional<LoraSpec>& lora);

// Writes one row of such a tensor's initial value. As in peft, A is uniform within +-1 / sqrt(inputs), and B
// is zero.
void initial_row(const ParameterTable& table, const TrainedTensor& tensor, uint64_t seed, int64_t row,
                 float* values);

}  // namespace tonic
