#include "checkpoint/families/shared_fields.h"

#include <nlohmann/json.hpp>

#include "checkpoint/families/rotary_fields.h"
#include "core/error.h"

namespace tonic {
namespace {

AttentionSpec read_heads(ConfigReader& config, int64_t hidden, std::optional<int64_t> head_dim) {
  const int64_t heads = config.size("num_attention_heads", ModelSpec::kMaxExtent);
  require(head_dim || config.has("head_dim") || hidden % heads == 0,
          "{}: hidden_size {} is not a multiple of num_attention_heads {}", config.origin(), hidden, heads);
  return {.heads = heads,
          .kv_heads = config.size("num_key_value_heads", ModelSpec::kMaxExtent, heads),
          .head_dim = config.size("head_dim", ModelSpec::kMaxExtent, head_dim.value_or(hidden / heads))};
}

std::optional<int32_t> read_padding_token(ConfigReader& config, int64_t vocabulary,
                                          std::optional<int32_t> fallback) {
  const int64_t id =
      config.integer("pad_token_id", config.is_absent("pad_token_id") ? fallback.value_or(-1) : -1);
  if (id >= 0 && id < vocabulary) return id;
  config.notes()["pad_token_id"] = nullptr;
  return std::nullopt;
}

}  // namespace

ModelSpec read_decoder(ConfigReader& config, const FamilyDefaults& defaults, bool with_rotary) {
  ModelSpec spec{.vocabulary = config.size("vocab_size", ModelSpec::kMaxExtent),
                 .hidden = config.size("hidden_size", ModelSpec::kMaxExtent),
                 .context = config.size("max_position_embeddings", ModelSpec::kMaxExtent, defaults.context),
                 .tied_head = config.flag("tie_word_embeddings", false)};
  if (defaults.norm_eps) spec.norm_eps = config.number("rms_norm_eps", defaults.norm_eps);
  spec.padding_token = read_padding_token(config, spec.vocabulary, defaults.padding_token);

  LayerSpec layer{.attention = read_heads(config, spec.hidden, defaults.head_dim),
                  .feed_forward = {.intermediate = config.size("intermediate_size", ModelSpec::kMaxExtent)}};
  if (with_rotary) layer.attention.rotary = read_rotary(config, defaults.theta, spec.context);
  config.support_only("hidden_act", R"("silu", "swish")");
  config.text("hidden_act", "silu");
  spec.layers.assign(config.size("num_hidden_layers", ModelSpec::kMaxLayers), layer);
  return spec;
}

void read_attention_bias(ConfigReader& config, ModelSpec& spec, bool fallback) {
  const bool bias = config.flag("attention_bias", fallback);
  for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = layer.attention.out_bias = bias;
}

void read_clip(ConfigReader& config, ModelSpec& spec) {
  if (!config.has("clip_qkv")) return;
  for (LayerSpec& layer : spec.layers) layer.attention.clip = config.number("clip_qkv");
}

void set_qk_norm(ModelSpec& spec, QkNorm norm) {
  for (LayerSpec& layer : spec.layers) layer.attention.qk_norm = norm;
}

void set_window(ConfigReader& config, ModelSpec& spec, int64_t window) {
  if (window > 0) config.support_only("layer_types", "null");
  for (LayerSpec& layer : spec.layers) layer.attention.window = window;
}

int64_t read_window(ConfigReader& config, int64_t fallback) {
  const int64_t window =
      config.size("sliding_window", ModelSpec::kMaxExtent, config.is_absent("sliding_window") ? fallback : 0);
  if (window == 0) config.notes()["sliding_window"] = nullptr;
  return window;
}

int64_t read_switched_window(ConfigReader& config) {
  const int64_t window = read_window(config, 4096);
  return config.flag("use_sliding_window", false) ? window : 0;
}

void read_layer_types(ConfigReader& config, ModelSpec& spec, int64_t window,
                      const std::function<bool(int64_t)>& slides) {
  constexpr const char* kSliding = "sliding_attention";
  constexpr const char* kFull = "full_attention";
  std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    for (int64_t i = 0; i < std::ssize(spec.layers); ++i)
      types.emplace_back(window > 0 && slides(i) ? kSliding : kFull);
  }
  if (types.size() != spec.layers.size()) config.reject("layer_types", "a list with an entry for each layer");
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i] == kFull) continue;
    if (types[i] != kSliding)
      config.reject("layer_types", "full_attention or sliding_attention in each layer");
    require(window > 0, "{}: layer_types has sliding layers, but there is no sliding_window",
            config.origin());
    spec.layers[i].attention.window = window;
  }
  config.notes()["layer_types"] = types;
}

}  // namespace tonic
