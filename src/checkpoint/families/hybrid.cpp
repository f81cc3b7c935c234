// Families in which most layers are Gated DeltaNets, and the rest attend.

#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "checkpoint/families/family.h"
#include "checkpoint/families/shared_fields.h"

namespace tonic {
namespace {

// `net` has the fallbacks, and what no field says.
void read_delta_layers(ConfigReader& config, ModelSpec& spec, DeltaNetSpec net,
                       const std::function<bool(int64_t)>& is_usual) {
  net.key_heads = config.size("linear_num_key_heads", ModelSpec::kMaxExtent, net.key_heads);
  net.value_heads = config.size("linear_num_value_heads", ModelSpec::kMaxExtent, net.value_heads);
  net.key_dim = config.size("linear_key_head_dim", ModelSpec::kMaxExtent, net.key_dim);
  net.value_dim = config.size("linear_value_head_dim", ModelSpec::kMaxExtent, net.value_dim);
  net.taps = config.size("linear_conv_kernel_dim", DeltaNetSpec::kMaxTaps, 4);
  const std::vector<bool> is_linear =
      read_layers_of_type(config, std::ssize(spec.layers), "linear_attention", is_usual);
  for (size_t i = 0; i < is_linear.size(); ++i) {
    if (is_linear[i]) spec.layers[i].mixer = net;
  }
}

struct QwenHybrid : Family {
  using Family::Family;

  // For text, multimodal RoPE is plain RoPE.
  static ModelSpec read_blocks(ConfigReader& config, int64_t kv_heads, bool interleaved) {
    const RotaryDefaults rotary{.head_share = 0.25, .other_keys = {"mrope_section", "mrope_interleaved"}};
    ModelSpec spec = read_decoder(
        config,
        {.context = 32768, .rotary = rotary, .head_dim = 256, .kv_heads = kv_heads, .intermediate = 5632});
    spec.norm_kind = NormKind::offset_rms;
    const int64_t period = config.size("full_attention_interval", ModelSpec::kMaxLayers, 4);
    read_delta_layers(config, spec,
                      {.key_heads = 16,
                       .value_heads = 32,
                       .key_dim = 128,
                       .value_dim = 128,
                       .norm_eps = spec.norm_eps,
                       .interleaved = interleaved},
                      [&](int64_t i) { return (i + 1) % period != 0; });
    config.support_only("output_gate_type", R"("silu", "swish")");
    config.support_only("attn_output_gate", "true");
    read_attention_bias(config, spec);
    set_qk_norm(spec, QkNorm::per_head);
    for (AttentionSpec& attention : attentions_of(spec)) attention.output_gate = true;
    return spec;
  }

  static FeedForwardSpec read_experts(ConfigReader& config, ModelSpec& spec, int64_t active) {
    spec.balancing_weight = config.number("router_aux_loss_coef", 0.001);
    return {.intermediate = config.size("moe_intermediate_size", ModelSpec::kMaxExtent, 512),
            .router = read_router(config, "num_experts", active),
            .shared = {{config.size("shared_expert_intermediate_size", ModelSpec::kMaxExtent, 512)}}};
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed_or_usual({{Role::delta_in, "model.layers.{0}.linear_attn.in_proj_qkv"},
                            {Role::delta_in, "model.layers.{0}.linear_attn.in_proj_qkv"},
                            {Role::delta_in, "model.layers.{0}.linear_attn.in_proj_qkv"},
                            {Role::delta_in, "model.layers.{0}.linear_attn.in_proj_z"},
                            {Role::delta_gates, "model.layers.{0}.linear_attn.in_proj_b"},
                            {Role::delta_gates, "model.layers.{0}.linear_attn.in_proj_a"},
                            {Role::delta_filter, "model.layers.{0}.linear_attn.conv1d.weight"},
                            {Role::delta_log_rates, "model.layers.{0}.linear_attn.A_log"},
                            {Role::delta_step_biases, "model.layers.{0}.linear_attn.dt_bias"},
                            {Role::delta_norm, "model.layers.{0}.linear_attn.norm"},
                            {Role::delta_out, "model.layers.{0}.linear_attn.out_proj"},
                            {Role::shared_gate_up, "model.layers.{0}.mlp.shared_expert.gate_proj"},
                            {Role::shared_gate_up, "model.layers.{0}.mlp.shared_expert.up_proj"},
                            {Role::shared_down, "model.layers.{0}.mlp.shared_expert.down_proj"},
                            {Role::shared_gate, "model.layers.{0}.mlp.shared_expert_gate"}},
                           parameter, expert);
  }

  // transformers saves the text model of a multimodal one under the names that it had there.
  std::string usual_name(const std::string& stored) const override {
    return boost::replace_first_copy(stored, "model.language_model.", "model.");
  }
};

struct Qwen35 final : QwenHybrid {
  Qwen35() : QwenHybrid("qwen3_5_text", "Qwen3_5ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override { return read_blocks(config, 4, false); }
};

struct Qwen35Moe final : QwenHybrid {
  Qwen35Moe() : QwenHybrid("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_blocks(config, 2, false);
    const FeedForwardSpec sparse = read_experts(config, spec, 8);
    for (LayerSpec& layer : spec.layers) layer.feed_forward = sparse;
    config.notes().erase("intermediate_size");
    return spec;
  }
};

struct Qwen3Next final : QwenHybrid {
  Qwen3Next() : QwenHybrid("qwen3_next", "Qwen3NextForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_blocks(config, 2, true);
    FeedForwardSpec sparse = read_experts(config, spec, 10);
    sparse.router->renormalise = config.flag("norm_topk_prob", true);
    read_sparse_layers(config, spec, sparse);
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    if (parameter.role == Role::delta_in) return {in_layer(parameter, "linear_attn.in_proj_qkvz")};
    if (parameter.role == Role::delta_gates) return {in_layer(parameter, "linear_attn.in_proj_ba")};
    return QwenHybrid::modules(parameter, expert);
  }
};

// Its layers that attend are OLMo 2's, while the others have their norms first.
struct OlmoHybrid final : Family {
  OlmoHybrid() : Family("olmo_hybrid", "OlmoHybridForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ConfigReader rope = config.section("rope_parameters");
    const bool rotates = !(rope.is_absent("rope_theta") ? config : rope).is_null("rope_theta");
    ModelSpec spec = read_decoder(config, {.context = 65536,
                                           .rotary = rotates ? std::optional(RotaryDefaults{}) : std::nullopt,
                                           .padding_token = 100277});
    if (!rotates) config.notes()["rope_parameters"] = {{"rope_type", "default"}, {"rope_theta", nullptr}};

    const int64_t layers = std::ssize(spec.layers);
    const int64_t heads = spec.layers.front().attention().heads;
    const int64_t key_heads = config.size("linear_num_key_heads", ModelSpec::kMaxExtent, heads);
    const int64_t key_dim =
        config.size("linear_key_head_dim", ModelSpec::kMaxExtent, 3 * spec.hidden / (4 * key_heads));
    read_delta_layers(config, spec,
                      {.key_heads = key_heads,
                       .value_heads = heads,
                       .key_dim = key_dim,
                       .value_dim = 2 * key_dim,
                       .max_strength = config.flag("linear_allow_neg_eigval", true) ? 2.0 : 1.0,
                       .norm_eps = 1e-5},
                      [&](int64_t i) { return i % 4 != 3 && (layers >= 4 || i + 1 < layers); });
    read_attention_bias(config, spec);
    set_qk_norm(spec, QkNorm::whole_projection);
    for (LayerSpec& layer : spec.layers) {
      if (!layer.attends()) continue;
      layer.norm_placement = NormPlacement::post;
      if (!rotates) layer.attention().rotary = no_rotation();
    }
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed_or_usual({{Role::delta_in, "model.layers.{0}.linear_attn.q_proj"},
                            {Role::delta_in, "model.layers.{0}.linear_attn.k_proj"},
                            {Role::delta_in, "model.layers.{0}.linear_attn.v_proj"},
                            {Role::delta_in, "model.layers.{0}.linear_attn.g_proj"},
                            {Role::delta_gates, "model.layers.{0}.linear_attn.b_proj"},
                            {Role::delta_gates, "model.layers.{0}.linear_attn.a_proj"},
                            {Role::delta_filter, "model.layers.{0}.linear_attn.q_conv1d.weight"},
                            {Role::delta_filter, "model.layers.{0}.linear_attn.k_conv1d.weight"},
                            {Role::delta_filter, "model.layers.{0}.linear_attn.v_conv1d.weight"},
                            {Role::delta_log_rates, "model.layers.{0}.linear_attn.A_log"},
                            {Role::delta_step_biases, "model.layers.{0}.linear_attn.dt_bias"},
                            {Role::delta_norm, "model.layers.{0}.linear_attn.o_norm"},
                            {Role::delta_out, "model.layers.{0}.linear_attn.o_proj"}},
                           parameter, expert);
  }

  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    const bool is_block_norm =
        parameter.role == Role::attention_norm || parameter.role == Role::feed_forward_norm;
    const bool is_post_norm = is_block_norm && spec.layers[parameter.layer].attends();
    return is_post_norm ? find_family("olmo2", name()).parts(parameter, spec)
                        : Family::parts(parameter, spec);
  }

  std::string usual_name(const std::string& stored) const override {
    return boost::replace_first_copy(
        boost::replace_first_copy(stored, "attention_layer_norm", "input_layernorm"),
        "feedforward_layer_norm", "post_attention_layernorm");
  }
};

}  // namespace

std::vector<const Family*> hybrid_families() { return adapters<Qwen35, Qwen35Moe, Qwen3Next, OlmoHybrid>(); }

}  // namespace tonic
