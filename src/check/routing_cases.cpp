#include "check/cases.h"

namespace tonic {
namespace {

// The whole path of a routed layer but for the experts' products, forward and backward.
void routing(Rig& rig, int64_t tokens, int64_t experts, int64_t active, int64_t width) {
  const auto integers = [&](const char* name, int64_t rows, int64_t cols) {
    return rig.expect_exactly(name, rig.poisoned(DType::i32, rows, cols));
  };
  const auto per_route = [&](const char* name) {
    return rig.expect(name, rig.poisoned(rig.wide(), tokens, active), 0);
  };
  std::vector<double> ids = rig.random_ids(tokens, 4);
  for (double& id : std::span(ids).subspan(1)) id -= 1;
  const Tensor targets = rig.given(DType::i32, tokens, ids);

  Tensor counts;
  for (const bool renormalise : {false, true}) {
    const Route route =
        rig.emit(Route{rig.activations(tokens, experts, 2), integers("experts", tokens, active),
                       per_route("weights"), renormalise});
    const Tensor places = rig.emit(SortRoutes{route.experts, integers("places", tokens, active),
                                              integers("offsets", experts + 1, 1)})
                              .places;
    rig.emit(Dispatch{rig.activations(tokens, width), places,
                      rig.output("dispatched", tokens * active, width, 0)});

    const Tensor routes = rig.activations(tokens * active, width);
    rig.emit(Combine{routes, places, route.weights, rig.output("combined", tokens, width)});
    rig.emit(Combine{routes, places, {}, rig.output("summed", tokens, width)});
    rig.emit(CombineGrad{rig.activations(tokens, width), routes, places, route.weights,
                         rig.output("d_routes", tokens * active, width), per_route("d_weights")});
    if (active > 1 || !renormalise) {  // Otherwise the gradient is zero, and no error is small beside it.
      rig.emit(RouteGrad{route.logits, route.experts, route.weights, rig.floats(rig.wide(), tokens, active),
                         rig.output("d_logits", tokens, experts), renormalise});
    }
    counts = rig.emit(CountRoutes{route.experts, targets, counts, integers("counts", 1, experts)}).counts;
  }
  std::vector<double> uneven = rig.random_ids(experts, 1000);
  rig.emit(BalanceGrad{rig.activations(tokens, experts), rig.given(DType::i32, 1, uneven), targets,
                       rig.given(rig.wide(), 1, {0.25}), rig.output("balancing", tokens, experts), 3});
}

}  // namespace

void add_routing_cases(OpCases& cases) {
  for (const auto& [tokens, experts, active, width] : {std::tuple{1, 8, 2, 64},
                                                       {5, 3, 1, 21},
                                                       {70, 128, 8, 40},
                                                       {33, 5, 5, 2880},
                                                       {3000, 32, 4, 16},
                                                       {9, 1000, 40, 8}}) {
    cases.add("routing", fmt::format("{}x{}x{}x{}", tokens, experts, active, width), routing, tokens, experts,
              active, width);
  }
}

}  // namespace tonic
