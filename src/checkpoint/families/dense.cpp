// Llama, and the dense families that keep its tensors.

#include <nlohmann/json.hpp>

#include "checkpoint/families/family.h"
#include "checkpoint/families/shared_fields.h"
#include "core/error.h"

namespace tonic {
namespace {

void read_biases(ConfigReader& config, ModelSpec& spec) {
  read_attention_bias(config, spec);
  for (LayerSpec& layer : spec.layers) layer.feed_forward.bias = config.flag("mlp_bias", false);
}

struct Llama final : Family {
  Llama() : Family("llama", "LlamaForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {});
    const int64_t heads = spec.layers.front().attention().heads;
    require(spec.hidden % heads == 0, "{}: hidden_size {} is not a multiple of num_attention_heads {}",
            config.origin(), spec.hidden, heads);
    read_biases(config, spec);
    return spec;
  }
};

struct SmolLm3 final : Family {
  SmolLm3() : Family("smollm3", "SmolLM3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 32768,
                                           .rotary = {{.theta = 2e6}},
                                           .padding_token = 128004,
                                           .tied_head = true,
                                           .kv_heads = 4});
    read_biases(config, spec);

    // Despite its name, the list has a one for each layer that rotates.
    const int64_t interval = config.size("no_rope_layer_interval", ModelSpec::kMaxLayers, 4);
    const std::vector<int64_t> flags = config.integers("no_rope_layers");
    if (!flags.empty() && flags.size() < spec.layers.size())
      config.reject("no_rope_layers", "a list with an entry for each layer");
    const auto rotates = [&](int64_t i) { return flags.empty() ? (i + 1) % interval != 0 : flags[i] != 0; };
    for (int64_t i = 0; i < std::ssize(spec.layers); ++i) {
      if (!rotates(i)) spec.layers[i].attention().rotary = no_rotation();
    }
    const bool slides = config.flag("use_sliding_window", false);
    read_layer_types(config, spec, read_window(config, 0), [&](int64_t i) { return slides && !rotates(i); });
    return spec;
  }
};

struct Granite final : Family {
  Granite() : Family("granite", "GraniteForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {});
    read_biases(config, spec);
    for (AttentionSpec& attention : attentions_of(spec))
      attention.scale = config.number("attention_multiplier", 1);
    spec.embedding_scale = config.number("embedding_multiplier", 1);
    spec.residual_scale = config.number("residual_multiplier", 1);
    spec.logit_scale = 1 / config.number("logits_scaling", 1);
    return spec;
  }
};

struct Mistral final : Family {
  Mistral() : Family("mistral", "MistralForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 131072});
    set_window(config, spec, read_window(config, 4096));
    return spec;
  }
};

struct Ministral3 final : Family {
  Ministral3() : Family("ministral3", "Ministral3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    constexpr const char* kRate = "llama_4_scaling_beta";
    constexpr const char* kPeriod = "original_max_position_embeddings";
    const RotaryDefaults rotary{
        .theta = 1e6,
        .scaling = R"({"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 16384,
                       "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})",
        .other_keys = {kRate, kPeriod, "max_position_embeddings"}};
    ModelSpec spec = read_decoder(config, {.context = 262144,
                                           .norm_eps = 1e-5,
                                           .rotary = rotary,
                                           .head_dim = 128,
                                           .padding_token = 11,
                                           .kv_heads = 8});
    set_window(config, spec, read_window(config, 0));
    ConfigReader rope(config.notes().at("rope_scaling"), config.origin() + ": rope_parameters");
    const QueryGrowth growth{rope.number(kRate), rope.size(kPeriod, ModelSpec::kMaxExtent)};
    for (AttentionSpec& attention : attentions_of(spec)) attention.query_growth = growth;
    return spec;
  }
};

void read_qwen_windows(ConfigReader& config, ModelSpec& spec) {
  const int64_t full_layers = config.integer("max_window_layers", 28);
  read_layer_types(config, spec, read_switched_window(config), [&](int64_t i) { return i >= full_layers; });
}

struct Qwen2 final : Family {
  Qwen2() : Family("qwen2", "Qwen2ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 32768});
    read_qwen_windows(config, spec);
    for (AttentionSpec& attention : attentions_of(spec)) attention.qkv_bias = true;
    return spec;
  }
};

struct Qwen3 final : Family {
  Qwen3() : Family("qwen3", "Qwen3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 32768, .head_dim = 128});
    read_qwen_windows(config, spec);
    read_attention_bias(config, spec);
    set_qk_norm(spec, QkNorm::per_head);
    return spec;
  }
};

struct Olmo final : Family {
  Olmo() : Family("olmo", "OlmoForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.norm_eps = std::nullopt, .padding_token = 1});
    spec.norm_kind = NormKind::bare_layer;
    spec.norm_eps = 1e-5;
    read_attention_bias(config, spec);
    read_clip(config, spec);
    return spec;
  }
};

// OLMo 2 and later: norms follow their blocks, and queries and keys are normalised across heads.
struct PostNormOlmo : Family {
  using Family::Family;

  static ModelSpec read_blocks(ConfigReader& config, const std::optional<RotaryDefaults>& rotary) {
    ModelSpec spec = read_decoder(config, {.norm_eps = 1e-5, .rotary = rotary, .padding_token = 1});
    read_attention_bias(config, spec);
    set_qk_norm(spec, QkNorm::whole_projection);
    for (LayerSpec& layer : spec.layers) layer.norm_placement = NormPlacement::post;
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    if (parameter.role == Role::attention_norm) return {in_layer(parameter, "post_attention_layernorm")};
    if (parameter.role == Role::feed_forward_norm) return {in_layer(parameter, "post_feedforward_layernorm")};
    return Family::modules(parameter, expert);
  }
};

struct Olmo2 final : PostNormOlmo {
  Olmo2() : PostNormOlmo("olmo2", "Olmo2ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override { return read_blocks(config, RotaryDefaults{}); }
};

struct Olmo3 final : PostNormOlmo {
  Olmo3() : PostNormOlmo("olmo3", "Olmo3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_blocks(config, std::nullopt);
    read_layer_types(config, spec, read_window(config, 4096), [](int64_t i) { return i % 4 != 3; });
    const double theta = config.number("rope_theta", 500000);
    set_rotary(spec, read_rotary_by_layer_type(config, {theta}, theta, spec.context));
    return spec;
  }
};

}  // namespace

std::vector<const Family*> dense_families() {
  return adapters<Llama, SmolLm3, Granite, Mistral, Ministral3, Qwen2, Qwen3, Olmo, Olmo2, Olmo3>();
}

}  // namespace tonic
