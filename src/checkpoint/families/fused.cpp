// Families whose files keep q, k and v in one tensor.

#include <nlohmann/json.hpp>

#include "checkpoint/families/family.h"
#include "checkpoint/families/shared_fields.h"
#include "core/error.h"

namespace tonic {
namespace {

struct Phi3 final : Family {
  Phi3() : Family("phi3", "Phi3ForCausalLM") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    ModelSpec spec = read_decoder(config, {.context = 4096,
                                           .norm_eps = 1e-5,
                                           .rotary = {{.head_share = 1, .has_long_rope = true}},
                                           .padding_token = 32000});
    set_window(config, spec, read_window(config, 0));
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed_or_usual({{Role::qkv, "model.layers.{0}.self_attn.qkv_proj"},
                            {Role::gate_up, "model.layers.{0}.mlp.gate_up_proj"}},
                           parameter, expert);
  }
};

struct Gpt2 final : Family {
  Gpt2() : Family("gpt2", "GPT2LMHeadModel") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    config.alias("n_embd", "hidden_size");
    config.alias("n_head", "num_attention_heads");
    config.alias("n_layer", "num_hidden_layers");
    config.alias("n_positions", "max_position_embeddings");
    config.support_only("activation_function", R"("gelu_new", "gelu_pytorch_tanh", "gelu_fast")");
    config.support_only("scale_attn_weights", "true");
    config.support_only("scale_attn_by_inverse_layer_idx", "false");
    config.support_only("add_cross_attention", "false");

    const int64_t hidden = config.size("n_embd", ModelSpec::kMaxExtent);
    const int64_t heads = config.size("n_head", ModelSpec::kMaxExtent);
    require(hidden % heads == 0, "{}: n_embd {} is not a multiple of n_head {}", config.origin(), hidden,
            heads);
    const LayerSpec layer{
        .mixer = AttentionSpec{.heads = heads,
                               .kv_heads = heads,
                               .head_dim = hidden / heads,
                               .rotary = no_rotation(),
                               .qkv_bias = true,
                               .out_bias = true},
        .feed_forward = {.intermediate = config.size("n_inner", ModelSpec::kMaxExtent, 4 * hidden),
                         .activation = Activation::gelu_tanh,
                         .bias = true}};
    return {.vocabulary = config.size("vocab_size", ModelSpec::kMaxExtent),
            .hidden = hidden,
            .context = config.size("n_positions", ModelSpec::kMaxExtent, 1024),
            .norm_eps = config.number("layer_norm_epsilon", 1e-5),
            .tied_head = config.flag("tie_word_embeddings", true),
            .layers = std::vector(config.size("n_layer", ModelSpec::kMaxLayers), layer),
            .norm_kind = NormKind::layer,
            .learned_positions = true};
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed({{Role::embedding, "transformer.wte"},
                   {Role::positions, "transformer.wpe"},
                   {Role::attention_norm, "transformer.h.{0}.ln_1"},
                   {Role::qkv, "transformer.h.{0}.attn.c_attn"},
                   {Role::attention_out, "transformer.h.{0}.attn.c_proj"},
                   {Role::feed_forward_norm, "transformer.h.{0}.ln_2"},
                   {Role::gate_up, "transformer.h.{0}.mlp.c_fc"},
                   {Role::down, "transformer.h.{0}.mlp.c_proj"},
                   {Role::final_norm, "transformer.ln_f"},
                   {Role::head, "lm_head"}},
                  parameter, expert);
  }

  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    StoredPart part = Family::parts(parameter, spec).front();
    part.transposed = parameter.kind == ParameterKind::projection;
    if (part.transposed) part.shape = {part.cols, part.rows};
    return {part};
  }

  std::string usual_name(const std::string& stored) const override {
    return stored.starts_with("transformer.") || stored.starts_with("lm_head.") ? stored
                                                                                : "transformer." + stored;
  }
};

// AMD's TinyTransformer v2: a Llama but for its names and its rotation, which pairs neighbours. Reordering
// each head's q and k rows, evens first, makes it one.
struct TinyLlamaV2 final : Family {
  TinyLlamaV2() : Family("tiny_llama_v2", "") {}

  const Family& saved_as() const override { return find_family("llama", name()); }

  ModelSpec read_spec(ConfigReader& config) const override {
    const Json fields = {{"vocab_size", config.size("vocab_size", ModelSpec::kMaxExtent, 1000)},
                         {"hidden_size", config.size("hidden_dim", ModelSpec::kMaxExtent, 256)},
                         {"num_hidden_layers", config.size("n_layers", ModelSpec::kMaxLayers, 4)},
                         {"num_attention_heads", config.size("n_heads", ModelSpec::kMaxExtent, 8)},
                         {"num_key_value_heads", config.size("n_kv_heads", ModelSpec::kMaxExtent, 4)},
                         {"intermediate_size", config.size("intermediate_dim", ModelSpec::kMaxExtent, 512)},
                         {"max_position_embeddings", config.size("max_seq_len", ModelSpec::kMaxExtent, 128)},
                         {"rope_theta", config.number("rope_theta", 10000)},
                         {"rms_norm_eps", config.number("norm_eps", 1e-6)},
                         {"tie_word_embeddings", true}};
    ConfigReader llama(fields, config.origin());
    ModelSpec spec = saved_as().read_spec(llama);
    config.notes() = llama.notes();
    return spec;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed({{Role::embedding, "token_embedding"},
                   {Role::attention_norm, "blocks.{0}.norm1"},
                   {Role::qkv, "blocks.{0}.attention.qkv_proj"},
                   {Role::attention_out, "blocks.{0}.attention.o_proj"},
                   {Role::feed_forward_norm, "blocks.{0}.norm2"},
                   {Role::gate_up, "blocks.{0}.feed_forward.gate_up_proj"},
                   {Role::down, "blocks.{0}.feed_forward.down_proj"},
                   {Role::final_norm, "norm"},
                   {Role::head, "output_proj"}},
                  parameter, expert);
  }

  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    StoredPart part = Family::parts(parameter, spec).front();
    if (parameter.role == Role::qkv) {
      part.interleaved_rows = parameter.segments[0] + parameter.segments[1];
      part.group_rows = spec.layers[parameter.layer].attention().head_dim;
    }
    return {part};
  }

  std::string usual_name(const std::string& stored) const override {
    constexpr std::string_view kCompiled = "_orig_mod.";
    return stored.substr(stored.starts_with(kCompiled) ? kCompiled.size() : 0);
  }
};

}  // namespace

std::vector<const Family*> fused_families() { return adapters<Phi3, Gpt2, TinyLlamaV2>(); }

}  // namespace tonic
