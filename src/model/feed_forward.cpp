#include "model/feed_forward.h"

#include <cmath>

namespace tonic {

GluShape glu_of(const FeedForwardSpec& spec) {
  const auto [slope, limit, shift, cubic] = spec.glu;
  return {static_cast<float>(slope), static_cast<float>(limit), static_cast<float>(shift),
          static_cast<float>(cubic)};
}

Tensor FeedForwardEmitter::emit(int layer, const Tensor& x, const Tensor& residual) {
  const FeedForwardSpec& spec = spec_.layers[layer].feed_forward;
  if (!spec.router) return summed_over_ranks(perceptron(layer, x, Role::gate_up, Role::down));
  if (!spec.shared) return summed_over_ranks(experts(layer, x, x));

  const Tensor shared = perceptron(layer, x, Role::shared_gate_up, Role::shared_down);
  if (spec.shared->join == SharedExpertSpec::Join::gated) {
    const Tensor share = gated(shared, project(x, Role::shared_gate, layer));
    return summed_over_ranks(sum(share, experts(layer, x, x)));
  }
  const Tensor dense = normalised(summed_over_ranks(shared), Role::shared_post_norm, layer);
  const Tensor for_router =
      scaled(normalised(residual, Role::router_norm, layer), 1 / std::sqrt(spec_.hidden));
  const Tensor sparse = experts(layer, for_router, normalised(residual, Role::experts_norm, layer));
  return sum(dense, normalised(summed_over_ranks(sparse), Role::experts_post_norm, layer));
}

Tensor FeedForwardEmitter::experts(int layer, const Tensor& for_router, const Tensor& x) {
  const RouterSpec& router = *spec_.layers[layer].feed_forward.router;
  const Route route = program_.emit(Route{.logits = project(for_router, Role::router, layer),
                                          .experts = integers(x.rows, router.active),
                                          .weights = wide(x.rows, router.active),
                                          .renormalise = router.renormalise});
  const SortRoutes sorted = program_.emit(
      SortRoutes{route.experts, integers(x.rows, router.active), integers(router.experts + 1, 1)});
  const Tensor routes =
      program_.emit(Dispatch{x, sorted.places, activations(sorted.places.count(), x.cols)}).out;
  Tensor outputs = perceptron(layer, routes, Role::gate_up, Role::down, sorted.offsets);
  if (model_.values(Role::expert_scales, layer))
    outputs = scaled(outputs, Role::expert_scales, layer, sorted.offsets);
  return program_.emit(Combine{outputs, sorted.places, route.weights, activations(x.rows, x.cols)}).out;
}

Tensor FeedForwardEmitter::perceptron(int layer, const Tensor& x, Role gate_up, Role down,
                                      const Tensor& offsets) {
  const FeedForwardSpec& spec = spec_.layers[layer].feed_forward;
  const Tensor widened = project(x, gate_up, layer, offsets);
  const Tensor activated =
      spec.activation == Activation::glu
          ? program_.emit(Glu{widened, activations(x.rows, widened.cols / 2), glu_of(spec)}).out
          : program_.emit(Gelu{widened, program_.temporary_like(widened)}).out;
  return project(activated, down, layer, offsets);
}

}  // namespace tonic
