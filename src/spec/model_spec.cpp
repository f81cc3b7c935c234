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
  require_positive("the rotary base", attention.rotary.theta);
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
    require_extent("the intermediate size", layer.feed_forward.intermediate);
  }
}

}  // namespace tonic
