// Gemma 3 and 4: a norm on both sides of each block, GeGLU, and five sliding layers to each full one.

#include <cmath>

#include <boost/lexical_cast/try_lexical_convert.hpp>
#include <nlohmann/json.hpp>

#include "checkpoint/families/family.h"
#include "checkpoint/families/shared_fields.h"
#include "core/error.h"

namespace tonic {
namespace {

struct Gemma : Family {
  using Family::Family;

  static ModelSpec read_blocks(ConfigReader& config, int64_t vocabulary, int64_t context) {
    ModelSpec spec = read_decoder(config, {.context = context,
                                           .rotary = std::nullopt,
                                           .head_dim = 256,
                                           .padding_token = 0,
                                           .tied_head = true,
                                           .is_geglu = true,
                                           .vocabulary = vocabulary,
                                           .heads = 8,
                                           .kv_heads = 4});
    read_attention_bias(config, spec);
    set_qk_norm(spec, QkNorm::per_head);
    for (LayerSpec& layer : spec.layers) layer.norm_placement = NormPlacement::both;
    spec.embedding_scale = std::sqrt(spec.hidden);
    if (config.has("final_logit_softcapping")) spec.logit_cap = config.number("final_logit_softcapping");
    config.support_only("attn_logit_softcapping", "null");
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed_or_usual({{Role::attention_post_norm, "model.layers.{0}.post_attention_layernorm"},
                            {Role::feed_forward_norm, "model.layers.{0}.pre_feedforward_layernorm"},
                            {Role::feed_forward_post_norm, "model.layers.{0}.post_feedforward_layernorm"},
                            {Role::shared_gate_up, "model.layers.{0}.mlp.gate_proj"},
                            {Role::shared_gate_up, "model.layers.{0}.mlp.up_proj"},
                            {Role::shared_down, "model.layers.{0}.mlp.down_proj"},
                            {Role::shared_post_norm, "model.layers.{0}.post_feedforward_layernorm_1"},
                            {Role::router_norm, "model.layers.{0}.router"},
                            {Role::router, "model.layers.{0}.router.proj"},
                            {Role::expert_scales, "model.layers.{0}.router.per_expert_scale"},
                            {Role::experts_norm, "model.layers.{0}.pre_feedforward_layernorm_2"},
                            {Role::experts_post_norm, "model.layers.{0}.post_feedforward_layernorm_2"},
                            {Role::layer_embeddings, "model.embed_tokens_per_layer"},
                            {Role::layer_projections, "model.per_layer_model_projection"},
                            {Role::layer_inputs_norm, "model.per_layer_projection_norm"},
                            {Role::layer_input_gate, "model.layers.{0}.per_layer_input_gate"},
                            {Role::layer_input_out, "model.layers.{0}.per_layer_projection"},
                            {Role::layer_input_post_norm, "model.layers.{0}.post_per_layer_input_norm"},
                            {Role::result_scale, "model.layers.{0}.layer_scalar"}},
                           parameter, expert);
  }
};

struct Gemma3 final : Gemma {
  Gemma3() : Gemma("gemma3_text", "Gemma3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_blocks(config, 262208, 131072);
    spec.norm_kind = NormKind::offset_rms;
    config.support_only("use_bidirectional_attention", "false");
    const int64_t period = config.size("sliding_window_pattern", ModelSpec::kMaxLayers, 6);
    read_layer_types(config, spec, read_window(config, 4096),
                     [&](int64_t i) { return (i + 1) % period != 0; });
    const RotaryByLayerType rotary =
        read_rotary_by_layer_type(config, {1e6}, config.number("rope_local_base_freq", 10000), spec.context);
    config.notes()["rope_local_base_freq"] = rotary.sliding.theta;
    set_rotary(spec, rotary);
    for (AttentionSpec& attention : attentions_of(spec))
      attention.scale = 1 / std::sqrt(config.size("query_pre_attn_scalar", ModelSpec::kMaxExtent, 256));
    return spec;
  }
};

// What Gemma 4 has in common with its unified form, which lacks experts and layers' inputs.
struct Gemma4Base : Gemma {
  using Gemma::Gemma;

  static ModelSpec read_blocks(ConfigReader& config, int64_t context, int64_t usual_window) {
    ModelSpec spec = Gemma::read_blocks(config, 262144, context);
    config.support_only("use_bidirectional_attention", R"("vision")");
    config.keep("use_bidirectional_attention");

    // transformers makes the last layer full, whatever the list says.
    read_layer_types(config, spec, read_window(config, usual_window),
                     [](int64_t i) { return (i + 1) % 6 != 0; });
    spec.layers.back().attention().window = 0;
    config.notes()["layer_types"].back() = "full_attention";

    // It reads only the newer spelling.
    for (const char* key : {"rope_scaling", "rope_theta"}) config.support_only(key, "null");
    const RotaryDefaults full{.theta = 1e6,
                              .scaling = R"({"rope_type": "proportional", "partial_rotary_factor": 0.25})"};
    set_rotary(spec, read_rotary_by_layer_type(config, full, 10000, spec.context));
    for (const char* key : {"rope_scaling", "rope_theta"}) config.notes().erase(key);

    for (LayerSpec& layer : spec.layers) {
      AttentionSpec& attention = layer.attention();
      attention.scale = 1;
      attention.normalises_values = true;
      attention.keys_are_values = config.flag("attention_k_eq_v", false) && attention.window == 0;
      layer.scales_result = true;
    }
    config.has("per_layer_config") ? read_layers_own_heads(config, spec)
                                   : read_full_layers_heads(config, spec);
    read_shared_layers(config, spec);
    return spec;
  }

  static void read_full_layers_heads(ConfigReader& config, ModelSpec& spec) {
    for (AttentionSpec& attention : attentions_of(spec)) {
      if (attention.window > 0) continue;
      attention.head_dim = config.size("global_head_dim", ModelSpec::kMaxExtent, 512);
      if (attention.keys_are_values)
        attention.kv_heads =
            config.size("num_global_key_value_heads", ModelSpec::kMaxExtent, attention.kv_heads);
    }
  }

  static void read_layers_own_heads(ConfigReader& config, ModelSpec& spec) {
    ConfigReader layers = config.section("per_layer_config");
    config.keep("per_layer_config");
    for (const std::string& key : layers.keys()) {
      size_t index = 0;
      if (!boost::conversion::try_lexical_convert(key, index) || index >= spec.layers.size())
        config.reject("per_layer_config", "an object whose keys are the numbers of layers");
      ConfigReader own = layers.section(key);
      AttentionSpec& attention = spec.layers[index].attention();
      attention.head_dim = own.size("head_dim", ModelSpec::kMaxExtent, attention.head_dim);
      attention.kv_heads = own.size("num_key_value_heads", ModelSpec::kMaxExtent, attention.kv_heads);
      for (const std::string& field : own.keys()) {
        if (!own.was_read(field)) own.support_only(field, "null");
      }
    }
  }

  // Each of the last few reads the keys and values of the last other layer of its type.
  static void read_shared_layers(ConfigReader& config, ModelSpec& spec) {
    const int64_t layers = std::ssize(spec.layers);
    const int64_t shared = config.integer("num_kv_shared_layers", 0);
    const int64_t widening = config.flag("use_double_wide_mlp", false) ? 2 : 1;
    if (shared < 0 || shared >= layers)
      config.reject("num_kv_shared_layers", "from zero to fewer than the layers");
    for (LayerSpec& layer : std::span(spec.layers).last(shared)) {
      AttentionSpec& attention = layer.attention();
      for (int source = 0; source < layers - shared; ++source) {
        if (spec.layers[source].attention().window == attention.window) attention.kv_source = source;
      }
      if (!attention.kv_source)
        config.reject("num_kv_shared_layers", "so few that a layer of each type is left");
      layer.feed_forward.intermediate *= widening;
    }
  }

  // Published files have projections of keys and values even for the layers that share them.
  bool carries(const std::string& name, const ModelSpec& spec) const override {
    for (size_t i = 0; i < spec.layers.size(); ++i) {
      const auto is_in = [&](char part) {
        return name.starts_with(fmt::format("model.layers.{}.self_attn.{}_", i, part));
      };
      if (spec.layers[i].attention().kv_source && (is_in('k') || is_in('v'))) return true;
    }
    return false;
  }
};

struct Gemma4 final : Gemma4Base {
  Gemma4() : Gemma4Base("gemma4_text", "Gemma4ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_blocks(config, 131072, 512);
    spec.layer_input_width = config.integer("hidden_size_per_layer_input",
                                            config.is_null("hidden_size_per_layer_input") ? 0 : 256);
    if (spec.layer_input_width != 0)
      config.support_only("vocab_size_per_layer_input", std::to_string(spec.vocabulary));
    if (!config.flag("enable_moe_block", false)) return spec;
    for (LayerSpec& layer : spec.layers) {
      FeedForwardSpec& network = layer.feed_forward;
      network.shared = {network.intermediate, SharedExpertSpec::Join::normalised};
      network.intermediate = config.size("moe_intermediate_size", ModelSpec::kMaxExtent);
      network.router = {config.size("num_experts", ModelSpec::kMaxExperts),
                        config.size("top_k_experts", ModelSpec::kMaxExperts)};
    }
    return spec;
  }

  // All the experts share a tensor.
  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    std::vector<StoredPart> parts = Family::parts(parameter, spec);
    if (parameter.role == Role::router_norm) parts.front().name = in_layer(parameter, "router.scale");
    if (!parameter.routed) return parts;
    return {{.name = in_layer(parameter,
                              parameter.role == Role::gate_up ? "experts.gate_up_proj" : "experts.down_proj"),
             .shape = {parameter.experts, parameter.rows / parameter.experts, parameter.cols},
             .first_row = 0,
             .rows = parameter.rows,
             .cols = parameter.cols,
             .matrices = parameter.experts}};
  }
};

struct Gemma4Unified final : Gemma4Base {
  Gemma4Unified() : Gemma4Base("gemma4_unified_text", "Gemma4UnifiedForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override { return read_blocks(config, 262144, 1024); }
};

}  // namespace

std::vector<const Family*> gemma_families() { return adapters<Gemma3, Gemma4, Gemma4Unified>(); }

}  // namespace tonic
