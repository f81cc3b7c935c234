#pragma once

// The ops of a mixture of experts. A route is one token's use of one expert. The routes are sorted by expert
// into rows of their own, on which a Linear with `offsets` is every expert's product at once. Nothing leaves
// the device.
//
// The forward ops obey the numerics contract of ops/forward.h.

#include <string_view>
#include <tuple>

#include "ops/tensor.h"

namespace tonic {

// Picks each token's experts by logit, best first and the lowest id among equals, and weighs them by the
// softmax over all the logits, or over the chosen ones if `renormalise`. The ids are valid whatever the
// logits hold.
struct Route {
  static constexpr std::string_view kName = "route";
  Tensor logits;   // [tokens, experts]
  Tensor experts;  // i32 [tokens, active]
  Tensor weights;  // wide [tokens, active]
  bool renormalise;

  auto operands() { return std::tie(logits, experts, weights); }
};

// A stable counting sort of the routes by expert.
struct SortRoutes {
  static constexpr std::string_view kName = "sort_routes";
  Tensor experts;
  Tensor places;   // i32 [tokens, active]: each route's row.
  Tensor offsets;  // i32 [experts + 1, 1]: expert e has rows offsets[e] up to offsets[e + 1].

  auto operands() { return std::tie(experts, places, offsets); }
};

// out[places[t, j]] = x[t]
struct Dispatch {
  static constexpr std::string_view kName = "dispatch";
  Tensor x;
  Tensor places;
  Tensor out;  // [tokens x active, width]

  auto operands() { return std::tie(x, places, out); }
};

// out[t] = the sum over j, in order, of weights[t, j] * routes[places[t, j]]
struct Combine {
  static constexpr std::string_view kName = "combine";
  Tensor routes;
  Tensor places;
  Tensor weights;  // Optional: without them this is the gradient of a Dispatch, or of a Gather with `copies`.
  Tensor out;

  auto operands() { return std::tie(routes, places, weights, out); }
};

struct CombineGrad {
  static constexpr std::string_view kName = "combine_grad";
  Tensor d_out;
  Tensor routes;
  Tensor places;
  Tensor weights;
  Tensor d_routes;
  Tensor d_weights;  // wide [tokens, active], written.

  auto operands() { return std::tie(d_out, routes, places, weights, d_routes, d_weights); }
};

struct RouteGrad {
  static constexpr std::string_view kName = "route_grad";
  Tensor logits;
  Tensor experts;
  Tensor weights;
  Tensor d_weights;
  Tensor d_logits;
  bool renormalise;

  auto operands() { return std::tie(logits, experts, weights, d_weights, d_logits); }
};

// counts[e] = earlier[e] + the routes to expert e from tokens whose target is not negative
struct CountRoutes {
  static constexpr std::string_view kName = "count_routes";
  Tensor experts;
  Tensor targets;  // i32 [tokens, 1]
  Tensor earlier;  // Optional.
  Tensor counts;   // i32 [1, experts]

  auto operands() { return std::tie(experts, targets, earlier, counts); }
};

// The gradient of weight * scale * sum(softmax(logits[t])[e] * counts[e]) / sum(counts), for each token whose
// target is not negative, and zero for the others.
struct BalanceGrad {
  static constexpr std::string_view kName = "balance_grad";
  Tensor logits;
  Tensor counts;
  Tensor targets;
  Tensor scale;  // wide [1, 1]
  Tensor d_logits;
  float weight;

  auto operands() { return std::tie(logits, counts, targets, scale, d_logits); }
};

}  // namespace tonic
