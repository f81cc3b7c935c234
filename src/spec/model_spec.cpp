#include "spec/model_spec.h"

#include <cmath>
#include <string_view>

#include "core/error.h"

namespace tonic {
namespace {

void require_extent(std::string_view name, int64_t value, int64_t limit = ModelSpec::kMaxExtent) {
  require(value >= 1 && value <= limit, "{} must be from 1 to {}, but is {}", name, limit, value);
}

void require_positive(std::string_view name, double value) {
  require(value > 0 && std::isnormal(static_cast<float>(value)), "{} must be a positive number, but is {}",
          name, value);
}

void validate(const RotarySpec& rotary, int64_t head_dim) {
  require_positive("the rotary base", rotary.theta);
  require_positive("the rotary attention factor", rotary_amplitude(rotary));
  for (const double frequency : rotary_frequencies(rotary, head_dim)) {
    require(frequency > 0 && std::isfinite(frequency), "the rotary scaling gives a frequency of {}",
            frequency);
  }
}

void validate(const AttentionSpec& attention) {
  require_extent("the number of attention heads", attention.heads);
  require_extent("the number of key and value heads", attention.kv_heads);
  require_extent("the head dimension", attention.head_dim);
  require_extent("attention heads times head dimension", attention.heads * attention.head_dim);
  require(attention.heads % attention.kv_heads == 0,
          "{} attention heads cannot be shared evenly among {} key and value heads", attention.heads,
          attention.kv_heads);
  require(attention.head_dim % 2 == 0, "rotary positions need an even head dimension, but it is {}",
          attention.head_dim);
  require(attention.clip > 0, "the clip on q, k and v must be positive, but is {}", attention.clip);
  if (attention.window != 0) require_extent("the sliding window", attention.window);
  validate(attention.rotary, attention.head_dim);
}

void validate(const FeedForwardSpec& feed_forward) {
  require_extent("the intermediate size", feed_forward.intermediate);
  require(feed_forward.swiglu.limit > 0, "the SwiGLU limit must be positive, but is {}",
          feed_forward.swiglu.limit);
  if (const auto& router = feed_forward.router) {
    require_extent("the number of experts", router->experts, ModelSpec::kMaxExperts);
    require_extent("the number of experts for each token", router->active, router->experts);
    require_extent("experts times intermediate size", router->experts * feed_forward.intermediate);
  }
}

}  // namespace

void validate(const ModelSpec& spec) {
  require_extent("the vocabulary size", spec.vocabulary);
  require_extent("the hidden size", spec.hidden);
  require_extent("the context length", spec.context);
  require_extent("the number of layers", std::ssize(spec.layers), ModelSpec::kMaxLayers);
  require_positive("the norm's epsilon", spec.norm_eps);
  for (const LayerSpec& layer : spec.layers) {
    validate(layer.attention);
    validate(layer.feed_forward);
  }
  require(spec.balancing_weight >= 0, "the balancing loss's weight must not be negative, but is {}",
          spec.balancing_weight);
}

}  // namespace tonic
