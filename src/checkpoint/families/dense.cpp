// Llama, and the dense families that keep its tensors.

#include "checkpoint/families/family.h"
#include "checkpoint/families/rotary_fields.h"
#include "checkpoint/families/shared_fields.h"
#include "core/error.h"

namespace tonic {
namespace {

struct Llama final : Family {
  Llama() : Family("llama", "LlamaForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {});
    const int64_t heads = spec.layers.front().attention.heads;
    require(spec.hidden % heads == 0, "{}: hidden_size {} is not a multiple of num_attention_heads {}",
            config.origin(), spec.hidden, heads);
    read_attention_bias(config, spec);
    for (LayerSpec& layer : spec.layers) layer.feed_forward.bias = config.flag("mlp_bias", false);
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

void read_qwen_windows(ConfigReader& config, ModelSpec& spec) {
  const int64_t full_layers = config.integer("max_window_layers", 28);
  read_layer_types(config, spec, read_switched_window(config), [&](int64_t i) { return i >= full_layers; });
}

struct Qwen2 final : Family {
  Qwen2() : Family("qwen2", "Qwen2ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 32768});
    read_qwen_windows(config, spec);
    for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = true;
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

  static ModelSpec read_blocks(ConfigReader& config, bool with_rotary) {
    ModelSpec spec = read_decoder(config, {.norm_eps = 1e-5, .padding_token = 1}, with_rotary);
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

  ModelSpec read_spec(ConfigReader& config) const override { return read_blocks(config, true); }
};

struct Olmo3 final : PostNormOlmo {
  Olmo3() : PostNormOlmo("olmo3", "Olmo3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_blocks(config, false);
    read_layer_types(config, spec, read_window(config, 4096), [](int64_t i) { return i % 4 != 3; });
    const RotaryByLayerType rotary = read_rotary_by_layer_type(config, 500000, spec.context);
    for (LayerSpec& layer : spec.layers) {
      layer.attention.rotary = layer.attention.window > 0 ? rotary.sliding : rotary.full;
    }
    return spec;
  }
};

}  // namespace

std::vector<const Family*> dense_families() {
  return adapters<Llama, Mistral, Qwen2, Qwen3, Olmo, Olmo2, Olmo3>();
}

}  // namespace tonic
