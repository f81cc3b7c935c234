#include "spec/model_spec.h"

#include <algorithm>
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
  for (const double share : {rotary.head_share, rotary.turning_share})
    require(share >= 0 && share <= 1, "the partial rotary factor must be from 0 to 1, but is {}", share);
  const int64_t width = rotary.width(head_dim);
  require(width > 0 && width % 2 == 0, "rotary positions turn pairs, but would take {} elements of a head",
          width);
  if (const auto* by_pair = std::get_if<LongScaling>(&rotary.scaling)) {
    require(std::ssize(by_pair->short_factors) == width / 2 && std::ssize(by_pair->long_factors) == width / 2,
            "short_factor and long_factor must each have {} entries", width / 2);
  }
  for (const int64_t context : {int64_t{1}, ModelSpec::kMaxExtent}) {
    for (const double frequency : rotary_frequencies(rotary, head_dim, context)) {
      require((frequency > 0 || (frequency == 0 && rotary.turning_share < 1)) && std::isfinite(frequency),
              "the rotary scaling gives a frequency of {}", frequency);
    }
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
  if (attention.scale) require_positive("the scale of attention's scores", *attention.scale);
  validate(attention.rotary, attention.head_dim);
}

void validate(const DeltaNetSpec& net) {
  require_extent("linear attention's key heads times their dimension", net.key_heads * net.key_dim);
  require_extent("linear attention's value heads times their dimension", net.value_heads * net.value_dim);
  require_extent("the size of linear attention's state", net.value_heads * net.value_dim * net.key_dim);
  require(net.value_heads % net.key_heads == 0,
          "linear attention's {} value heads cannot be shared evenly among {} key heads", net.value_heads,
          net.key_heads);
  require_extent("the length of linear attention's convolution", net.taps, DeltaNetSpec::kMaxTaps);
}

void validate_sharing(const ModelSpec& spec, const AttentionSpec& reader) {
  const AttentionSpec& source = spec.layers.at(*reader.kv_source).attention();
  require(reader.kv_heads == source.kv_heads && reader.head_dim == source.head_dim,
          "a layer cannot share the keys and values of layer {}, whose heads differ", *reader.kv_source);
}

template <class Attention>
std::vector<std::reference_wrapper<Attention>> attentions_in(auto& layers) {
  std::vector<std::reference_wrapper<Attention>> found;
  for (auto& layer : layers) {
    if (layer.attends()) found.emplace_back(layer.attention());
  }
  return found;
}

void validate(const FeedForwardSpec& feed_forward) {
  require_extent("the intermediate size", feed_forward.intermediate);
  require(feed_forward.glu.limit > 0, "the SwiGLU limit must be positive, but is {}", feed_forward.glu.limit);
  if (const auto& router = feed_forward.router) {
    require_extent("the number of experts", router->experts, ModelSpec::kMaxExperts);
    require_extent("the number of experts for each token", router->active, router->experts);
    require_extent("experts times intermediate size", router->experts * feed_forward.intermediate);
  }
}

void validate(const DrafterSpec& drafter, const ModelSpec& spec) {
  require_extent("the width of the target's states together", drafter.state_width * drafter.tap_count());
  require_extent("the draft vocabulary's size", drafter.head_rows, spec.vocabulary);
  const BlockDrafting* block = drafter.block();
  require(block != nullptr || spec.layers.size() == 1, "this kind of drafter has one layer, not {}",
          spec.layers.size());
  if (block == nullptr) return;
  require(block->drafts() > 0, "a block of {} has no room for a draft", block->block);
  require(block->mask_token >= 0 && block->mask_token < spec.vocabulary,
          "the mask token {} is outside the vocabulary", block->mask_token);
  if (block->markov_rank != 0) require_extent("the Markov head's rank", block->markov_rank);
}

}  // namespace

bool ModelSpec::is_recurrent() const { return !std::ranges::all_of(layers, &LayerSpec::attends); }

int64_t ModelSpec::usual_context() const {
  const auto* by_pair = std::get_if<LongScaling>(&attentions_of(*this).front().get().rotary.scaling);
  return by_pair != nullptr ? std::min(context, by_pair->original_context) : context;
}

std::vector<std::reference_wrapper<AttentionSpec>> attentions_of(ModelSpec& spec) {
  return attentions_in<AttentionSpec>(spec.layers);
}

std::vector<std::reference_wrapper<const AttentionSpec>> attentions_of(const ModelSpec& spec) {
  return attentions_in<const AttentionSpec>(spec.layers);
}

void validate(const ModelSpec& spec) {
  require_extent("the vocabulary size", spec.vocabulary);
  require_extent("the hidden size", spec.hidden);
  require_extent("the context length", spec.context);
  require_extent("the number of layers", std::ssize(spec.layers), ModelSpec::kMaxLayers);
  require_positive("the norm's epsilon", spec.norm_eps);
  for (const LayerSpec& layer : spec.layers) {
    std::visit([](const auto& mixer) { validate(mixer); }, layer.mixer);
    validate(layer.feed_forward);
  }
  require(!attentions_of(spec).empty(), "at least one layer must have full or sliding attention");
  for (const AttentionSpec& attention : attentions_of(spec)) {
    if (attention.kv_source) validate_sharing(spec, attention);
  }
  require_positive("the embedding's multiplier", spec.embedding_scale);
  require_positive("the residual multiplier", spec.residual_scale);
  require_positive("the logits' scale", spec.logit_scale);
  if (spec.logit_cap != kUnlimited) require_positive("the cap on logits", spec.logit_cap);
  if (spec.layer_input_width != 0)
    require_extent("layers times their inputs' width", std::ssize(spec.layers) * spec.layer_input_width);
  require(spec.balancing_weight >= 0, "the balancing loss's weight must not be negative, but is {}",
          spec.balancing_weight);
  if (spec.drafter) validate(*spec.drafter, spec);
}

}  // namespace tonic
