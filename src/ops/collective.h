#pragma once

// The ops of a program that runs on several ranks at once.

#include <string_view>
#include <tuple>
#include <vector>

#include "ops/tensor.h"

namespace tonic {

class Communicator;

// An exchange among all the ranks of a Communicator, which prepares it in place of the back end. Every rank
// emits the same collectives in the same order.
//
// Rank r owns rows bounds[r] up to bounds[r + 1] of `whole`. `part` has the shape of this rank's, and may be
// those very rows. It is absent if there are none.
struct Collective {
  static constexpr std::string_view kName = "collective";

  enum class Kind : uint8_t {
    all_reduce,      // whole = the sum of all ranks' wholes. There is no part, and no bounds.
    reduce_scatter,  // part = this rank's rows of that sum.
    all_gather,      // whole = all ranks' parts.
    all_to_all,      // Row r of part = this rank's row of rank r's whole. Each has a row for every rank.
  };

  // The ops between a start and its finish run beside the exchange, and leave its tensors alone.
  enum class Phase : uint8_t { both, start, finish };

  Communicator* ranks;
  Kind kind;
  Tensor whole;
  Tensor part;
  std::vector<int64_t> bounds;
  Phase phase = Phase::both;

  auto operands() { return std::tie(whole, part); }
};

// x = 0
struct Clear {
  static constexpr std::string_view kName = "clear";
  Tensor x;

  auto operands() { return std::tie(x); }
};

}  // namespace tonic
