// Mixtures of experts.

#include <fmt/core.h>

#include "checkpoint/families/family.h"
#include "checkpoint/families/shared_fields.h"

namespace tonic {
namespace {

struct Mixtral final : Family {
  Mixtral() : Family("mixtral", "MixtralForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 131072, .norm_eps = 1e-5, .rotary = {{.theta = 1e6}}});
    set_window(config, spec, read_window(config, 0));
    const RouterSpec router = read_router(config, "num_local_experts", 2);
    for (LayerSpec& layer : spec.layers) layer.feed_forward.router = router;
    spec.balancing_weight = config.number("router_aux_loss_coef", 0.001);
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    const auto matrix = [&](int number) {
      return in_layer(parameter, fmt::format("block_sparse_moe.experts.{}.w{}", expert, number));
    };
    if (parameter.role == Role::router) return {in_layer(parameter, "block_sparse_moe.gate")};
    if (parameter.role == Role::gate_up) return {matrix(1), matrix(3)};
    if (parameter.role == Role::down) return {matrix(2)};
    return Family::modules(parameter, expert);
  }
};

struct Qwen3Moe final : Family {
  Qwen3Moe() : Family("qwen3_moe", "Qwen3MoeForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 32768});
    read_attention_bias(config, spec);
    set_qk_norm(spec, QkNorm::per_head);
    set_window(config, spec, read_switched_window(config));

    FeedForwardSpec sparse{.intermediate = config.size("moe_intermediate_size", ModelSpec::kMaxExtent),
                           .router = read_router(config, "num_experts", 8)};
    sparse.router->renormalise = config.flag("norm_topk_prob", false);
    read_sparse_layers(config, spec, sparse);
    spec.balancing_weight = config.number("router_aux_loss_coef", 0.001);
    return spec;
  }
};

struct Olmoe final : Family {
  Olmoe() : Family("olmoe", "OlmoeForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 4096, .norm_eps = 1e-5, .padding_token = 1});
    read_attention_bias(config, spec);
    read_clip(config, spec);
    set_qk_norm(spec, QkNorm::whole_projection);
    RouterSpec router = read_router(config, "num_experts", 8);
    router.renormalise = config.flag("norm_topk_prob", false);
    for (LayerSpec& layer : spec.layers) layer.feed_forward.router = router;
    spec.balancing_weight = config.number("router_aux_loss_coef", 0.01);
    return spec;
  }
};

struct GptOss final : Family {
  GptOss() : Family("gpt_oss", "GptOssForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    const RotaryDefaults rotary{
        .theta = 150000,
        .scaling =
            R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})"};
    ModelSpec spec =
        read_decoder(config, {.context = 131072, .norm_eps = 1e-5, .rotary = rotary, .head_dim = 64});
    read_attention_bias(config, spec, true);
    read_layer_types(config, spec, read_window(config, 128), [](int64_t i) { return i % 2 == 0; });

    // transformers has the limit built in, except on its MXFP4 path.
    config.support_only("swiglu_limit", "7");
    RouterSpec router = read_router(config, "num_local_experts", 4);
    router.bias = true;
    for (LayerSpec& layer : spec.layers) {
      layer.attention().sinks = true;
      layer.feed_forward.glu = {.slope = 1.702, .limit = 7, .shift = 1};
      layer.feed_forward.bias = true;
      layer.feed_forward.router = router;
    }
    spec.balancing_weight = config.number("router_aux_loss_coef", 0.001);
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    if (parameter.role == Role::router) return {in_layer(parameter, "mlp.router")};
    return Family::modules(parameter, expert);
  }

  // All the experts share a tensor, in which gate and up alternate.
  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    if (!parameter.routed) return Family::parts(parameter, spec);
    const bool is_gate_up = parameter.role == Role::gate_up;
    const bool is_bias = parameter.kind == ParameterKind::bias;
    const int64_t outputs = parameter.rows / parameter.experts;
    const std::string name =
        fmt::format("mlp.experts.{}_proj{}", is_gate_up ? "gate_up" : "down", is_bias ? "_bias" : "");
    return {{.name = in_layer(parameter, name),
             .shape = is_bias ? std::vector{parameter.experts, outputs}
                              : std::vector{parameter.experts, parameter.cols, outputs},
             .first_row = 0,
             .rows = parameter.rows,
             .cols = parameter.cols,
             .matrices = parameter.experts,
             .transposed = !is_bias,
             .interleaved_rows = is_gate_up ? parameter.rows : 0,
             .group_rows = outputs}};
  }
};

}  // namespace

std::vector<const Family*> routed_families() { return adapters<Mixtral, Qwen3Moe, Olmoe, GptOss>(); }

}  // namespace tonic
