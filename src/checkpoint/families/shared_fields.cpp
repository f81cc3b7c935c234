#include "checkpoint/families/shared_fields.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

AttentionSpec read_heads(ConfigReader& config, int64_t hidden, const FamilyDefaults& defaults) {
  const std::optional<int64_t>& head_dim = defaults.head_dim;
  const int64_t heads = config.size("num_attention_heads", ModelSpec::kMaxExtent, defaults.heads);
  require(head_dim || config.has("head_dim") || hidden % heads == 0,
          "{}: hidden_size {} is not a multiple of num_attention_heads {}", config.origin(), hidden, heads);
  return {.heads = heads,
          .kv_heads = config.size(
              "num_key_value_heads", ModelSpec::kMaxExtent,
              config.is_absent("num_key_value_heads") ? defaults.kv_heads.value_or(heads) : heads),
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

ModelSpec read_decoder(ConfigReader& config, const FamilyDefaults& defaults) {
  ModelSpec spec{.vocabulary = config.size("vocab_size", ModelSpec::kMaxExtent, defaults.vocabulary),
                 .hidden = config.size("hidden_size", ModelSpec::kMaxExtent),
                 .context = config.size("max_position_embeddings", ModelSpec::kMaxExtent, defaults.context),
                 .tied_head = config.flag("tie_word_embeddings", defaults.tied_head)};
  if (defaults.norm_eps) spec.norm_eps = config.number("rms_norm_eps", defaults.norm_eps);
  spec.padding_token = read_padding_token(config, spec.vocabulary, defaults.padding_token);

  LayerSpec layer{.mixer = read_heads(config, spec.hidden, defaults),
                  .feed_forward = {.intermediate = config.size("intermediate_size", ModelSpec::kMaxExtent,
                                                               defaults.intermediate)}};
  if (defaults.rotary) layer.attention().rotary = read_rotary(config, *defaults.rotary, spec.context);
  if (defaults.is_geglu) {
    config.support_only("hidden_activation", R"("gelu_pytorch_tanh", "gelu_new")");
    config.text("hidden_activation", "gelu_pytorch_tanh");
    layer.feed_forward.glu = kGeGlu;
  } else {
    config.support_only("hidden_act", R"("silu", "swish")");
    config.text("hidden_act", "silu");
  }
  spec.layers.assign(config.size("num_hidden_layers", ModelSpec::kMaxLayers), layer);
  return spec;
}

void read_attention_bias(ConfigReader& config, ModelSpec& spec, bool fallback) {
  const bool bias = config.flag("attention_bias", fallback);
  for (AttentionSpec& attention : attentions_of(spec)) attention.qkv_bias = attention.out_bias = bias;
}

void read_clip(ConfigReader& config, ModelSpec& spec) {
  if (!config.has("clip_qkv")) return;
  for (AttentionSpec& attention : attentions_of(spec)) attention.clip = config.number("clip_qkv");
}

void set_qk_norm(ModelSpec& spec, QkNorm norm) {
  for (AttentionSpec& attention : attentions_of(spec)) attention.qk_norm = norm;
}

void set_window(ConfigReader& config, ModelSpec& spec, int64_t window) {
  if (window > 0) config.support_only("layer_types", "null");
  for (AttentionSpec& attention : attentions_of(spec)) attention.window = window;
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

std::vector<bool> read_layers_of_type(ConfigReader& config, int64_t layers, const std::string& type,
                                      const std::function<bool(int64_t)>& is_usual) {
  constexpr const char* kFull = "full_attention";
  std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    for (int64_t i = 0; i < layers; ++i) types.emplace_back(is_usual(i) ? type : kFull);
  }
  if (std::ssize(types) != layers) config.reject("layer_types", "a list with an entry for each layer");
  std::vector<bool> chosen;
  for (const std::string& own : types) {
    if (own != type && own != kFull)
      config.reject("layer_types", fmt::format("{} or {} in each layer", kFull, type));
    chosen.push_back(own == type);
  }
  config.notes()["layer_types"] = types;
  return chosen;
}

void read_layer_types(ConfigReader& config, ModelSpec& spec, int64_t window,
                      const std::function<bool(int64_t)>& slides) {
  const std::vector<bool> sliding = read_layers_of_type(config, std::ssize(spec.layers), "sliding_attention",
                                                        [&](int64_t i) { return window > 0 && slides(i); });
  for (size_t i = 0; i < sliding.size(); ++i) {
    if (!sliding[i]) continue;
    require(window > 0, "{}: layer_types has sliding layers, but there is no sliding_window",
            config.origin());
    spec.layers[i].attention().window = window;
  }
}

void set_rotary(ModelSpec& spec, const RotaryByLayerType& rotary) {
  for (AttentionSpec& attention : attentions_of(spec))
    attention.rotary = attention.window > 0 ? rotary.sliding : rotary.full;
}

RouterSpec read_router(ConfigReader& config, const std::string& count_key, int64_t active) {
  config.alias(count_key, count_key == "num_experts" ? "num_local_experts" : "num_experts");
  return {.experts = config.size(count_key, ModelSpec::kMaxExperts),
          .active = config.size("num_experts_per_tok", ModelSpec::kMaxExperts, active)};
}

void read_sparse_layers(ConfigReader& config, ModelSpec& spec, const FeedForwardSpec& sparse) {
  const int64_t period = config.size("decoder_sparse_step", ModelSpec::kMaxLayers, 1);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  for (int64_t i = period - 1; i < std::ssize(spec.layers); i += period) {
    if (std::ranges::count(dense, i) == 0) spec.layers[i].feed_forward = sparse;
  }
}

}  // namespace tonic
