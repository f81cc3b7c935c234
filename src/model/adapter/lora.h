#pragma once

// Low-rank adaptation: the model's own weights stay as they are, and each projection W acts as
// W + scale * B A, where A and B have a small rank and are trained in its place.
//
// A fused projection has a pair for each of its blocks of rows, such as q, k and v. The As are stacked and
// the Bs lie along a diagonal, so that two products serve them all:
//
//       | Aq |         | Bq  0   0  |
//   A = | Ak |     B = | 0   Bk  0  |
//       | Av |         | 0   0   Bv |
//
// Each block has room for the largest rank among them. What it does not use is zero in both factors, so
// neither gets a gradient there.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "spec/parameters.h"

namespace tonic {

struct LoraBlock {
  int64_t rows;
  int64_t rank = 0;  // Zero if these rows are not adapted.
  double scale = 0;

  bool operator==(const LoraBlock&) const = default;
};

// Parameters go by their name().
struct LoraSpec {
  using Blocks = std::map<std::string, std::vector<LoraBlock>>;

  int64_t rank;
  double alpha;

  // Without a choice, every segment of every dense projection has that rank and a scale of alpha / rank.
  std::optional<Blocks> chosen;

  // What is trained directly: some tokens' rows of a table, as model/adapter/token_rows.h says, and whole
  // parameters.
  std::map<std::string, std::vector<int32_t>> tokens;
  std::set<std::string> whole;
  double token_rate = 1;  // The learning rate of those rows, over that of the rest.

  // Empty if the parameter has no pair.
  std::vector<LoraBlock> blocks(const Parameter& parameter) const;

  // The rows of its A and the columns of its B: those of one block, and of all.
  int64_t block_width(const Parameter& parameter) const;
  int64_t width(const Parameter& parameter) const {
    return block_width(parameter) * std::ssize(blocks(parameter));
  }

  // Scalars that are trained, without those that stay zero.
  int64_t count(const ParameterTable& table) const;
};

// A tensor that training changes: a parameter, a factor of its adapter, or some of its rows.
struct TrainedTensor {
  enum Kind : uint8_t { whole, lora_a, lora_b, token_rows };

  int parameter;
  Kind kind;
  std::string name;
  int64_t rows;
  int64_t cols;
};

// Without LoRA these are the table's parameters. They are in the table's order.
std::vector<TrainedTensor> trained_tensors(const ParameterTable& table, const std::optional<LoraSpec>& lora);

// Writes one row of a new pair's factor. As in peft, A is uniform within +-1 / sqrt(inputs), and B is zero.
void initial_row(const LoraSpec& lora, const Parameter& parameter, const TrainedTensor& factor, uint64_t seed,
                 int64_t row, float* values);

}  // namespace tonic
