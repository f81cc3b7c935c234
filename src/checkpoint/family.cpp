#include "checkpoint/family.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

constexpr int64_t kMaxExtent = ModelSpec::kMaxExtent;

// transformers 4 spells these `rope_theta` and `rope_scaling`; 5 gathers them in `rope_parameters`.
RotarySpec read_rotary(const ConfigReader& config) {
  RotarySpec rotary{.theta = config.number("rope_theta", RotarySpec{}.theta)};
  config.support_only("partial_rotary_factor", "1");
  config.support_only("rope_interleaved", "false");
  for (const char* spelling : {"rope_parameters", "rope_scaling"}) {
    const ConfigReader rope = config.section(spelling);
    rope.support_only("rope_type", R"("default")");
    rope.support_only("type", R"("default")");
    for (const std::string& key : rope.keys()) {
      if (key == "rope_type" || key == "type" || key == "rope_theta") continue;
      rope.support_only(key, key.ends_with("factor") ? "1" : "null");
    }
    rotary.theta = rope.number("rope_theta", rotary.theta);
  }
  return rotary;
}

AttentionSpec read_attention(const ConfigReader& config, int64_t hidden) {
  config.support_only("attention_bias", "false");
  config.support_only("sliding_window", "null");
  config.support_only("clip_qkv", "null");
  const int64_t heads = config.size("num_attention_heads", kMaxExtent);
  require(hidden % heads == 0, "{}: hidden_size {} is not a multiple of num_attention_heads {}",
          config.origin(), hidden, heads);
  return {.heads = heads,
          .kv_heads = config.size("num_key_value_heads", kMaxExtent, heads),
          .head_dim = config.size("head_dim", kMaxExtent, hidden / heads),
          .rotary = read_rotary(config)};
}

FeedForwardSpec read_feed_forward(const ConfigReader& config) {
  config.support_only("hidden_act", R"("silu")");
  config.support_only("mlp_bias", "false");
  return {.intermediate = config.size("intermediate_size", kMaxExtent)};
}

std::string in_layer(const Parameter& parameter, std::string_view module) {
  return fmt::format("model.layers.{}.{}", parameter.layer, module);
}

class Llama final : public Family {
  std::string_view name() const override { return "llama"; }
  std::string_view architecture() const override { return "LlamaForCausalLM"; }
};

// Norms follow their blocks, and queries and keys are normalised across all heads.
class Olmo2 final : public Family {
  std::string_view name() const override { return "olmo2"; }
  std::string_view architecture() const override { return "Olmo2ForCausalLM"; }

  ModelSpec read_spec(const ConfigReader& config) const override {
    ModelSpec spec = Family::read_spec(config);
    spec.norm_eps = config.number("rms_norm_eps", 1e-5);
    for (LayerSpec& layer : spec.layers) {
      layer.norm_placement = NormPlacement::post;
      layer.attention.qk_norm = QkNorm::whole_projection;
    }
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter) const override {
    if (parameter.role == Role::attention_norm) return {in_layer(parameter, "post_attention_layernorm")};
    if (parameter.role == Role::feed_forward_norm) return {in_layer(parameter, "post_feedforward_layernorm")};
    return Family::modules(parameter);
  }
};

}  // namespace

ModelSpec Family::read_spec(const ConfigReader& config) const {
  const int64_t hidden = config.size("hidden_size", kMaxExtent);
  const LayerSpec layer{.attention = read_attention(config, hidden),
                        .feed_forward = read_feed_forward(config)};
  return {.vocabulary = config.size("vocab_size", kMaxExtent),
          .hidden = hidden,
          .context = config.size("max_position_embeddings", kMaxExtent, 2048),
          .norm_eps = config.number("rms_norm_eps", 1e-6),
          .tied_head = config.flag("tie_word_embeddings", false),
          .layers = std::vector(config.size("num_hidden_layers", ModelSpec::kMaxLayers), layer)};
}

Json Family::write_spec(const ModelSpec& spec) const {
  const LayerSpec& layer = spec.layers.front();
  return {{"vocab_size", spec.vocabulary},
          {"hidden_size", spec.hidden},
          {"intermediate_size", layer.feed_forward.intermediate},
          {"num_hidden_layers", spec.layers.size()},
          {"num_attention_heads", layer.attention.heads},
          {"num_key_value_heads", layer.attention.kv_heads},
          {"head_dim", layer.attention.head_dim},
          {"hidden_act", "silu"},
          {"max_position_embeddings", spec.context},
          {"rms_norm_eps", spec.norm_eps},
          {"rope_theta", layer.attention.rotary.theta},
          {"tie_word_embeddings", spec.tied_head}};
}

std::vector<std::string> Family::modules(const Parameter& parameter) const {
  const auto at = [&](std::string_view module) { return in_layer(parameter, module); };
  switch (parameter.role) {
    case Role::embedding:
      return {"model.embed_tokens"};
    case Role::attention_norm:
      return {at("input_layernorm")};
    case Role::qkv:
      return {at("self_attn.q_proj"), at("self_attn.k_proj"), at("self_attn.v_proj")};
    case Role::q_norm:
      return {at("self_attn.q_norm")};
    case Role::k_norm:
      return {at("self_attn.k_norm")};
    case Role::attention_out:
      return {at("self_attn.o_proj")};
    case Role::feed_forward_norm:
      return {at("post_attention_layernorm")};
    case Role::gate_up:
      return {at("mlp.gate_proj"), at("mlp.up_proj")};
    case Role::down:
      return {at("mlp.down_proj")};
    case Role::final_norm:
      return {"model.norm"};
    case Role::head:
      return {"lm_head"};
  }
  fail("{} has no tensor for {}", name(), parameter.name());
}

std::vector<StoredSegment> stored_segments(const Family& family, const Parameter& parameter) {
  std::vector<StoredSegment> segments;
  int64_t first_row = 0;
  for (std::string& module : family.modules(parameter)) {
    const int64_t rows = parameter.segments[segments.size()];
    const bool is_vector = parameter.kind == ParameterKind::gain;
    segments.push_back({std::move(module), first_row, rows,
                        is_vector ? std::vector{parameter.cols} : std::vector{rows, parameter.cols}});
    first_row += rows;
  }
  return segments;
}

const Family& find_family(std::string_view name, std::string_view origin) {
  static const Llama kLlama;
  static const Olmo2 kOlmo2;
  std::vector<std::string_view> names;
  for (const Family* family : std::initializer_list<const Family*>{&kLlama, &kOlmo2}) {
    if (family->name() == name) return *family;
    names.push_back(family->name());
  }
  fail("{} is \"{}\", but the supported families are {}", origin, name, fmt::join(names, ", "));
}

}  // namespace tonic
