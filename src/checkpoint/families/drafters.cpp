#include "checkpoint/families/drafters.h"

#include <cstring>

#include <boost/algorithm/string/erase.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "checkpoint/families/shared_fields.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kWrapperKey = "speculators_model_type";

// `shift` is one where a number stands for a layer's output, not its input.
std::vector<int> read_taps(ConfigReader& config, std::string_view key, int shift) {
  std::vector<int> taps;
  for (const int64_t layer : config.integers(key)) {
    if (layer + shift < 0 || layer > ModelSpec::kMaxLayers)
      config.reject(key, "a list of the target's layers");
    taps.push_back(static_cast<int>(layer) + shift);
  }
  return taps;
}

// The layers, from the top of the configuration or from within a wrapper. A block drafter's are Qwen3's.
ModelSpec read_drafter_layers(ConfigReader& config, bool drafts_blocks) {
  const auto read = [&](ConfigReader& own) {
    const bool is_qwen = own.text("model_type", drafts_blocks ? "qwen3" : "llama") == "qwen3";
    if (!drafts_blocks) own.support_only("model_type", R"("llama", "qwen3")");
    ModelSpec spec = read_decoder(own, {.head_dim = is_qwen ? std::optional<int64_t>(128) : std::nullopt});
    read_attention_bias(own, spec);
    own.support_only("mlp_bias", "false");
    read_layer_types(own, spec, read_window(own, 0), [](int64_t) { return false; });
    if (is_qwen || drafts_blocks) set_qk_norm(spec, QkNorm::per_head);
    return spec;
  };
  std::optional<ConfigReader> wrapped;
  if (config.has(kWrapperKey)) wrapped.emplace(config.section("transformer_layer_config"));
  ModelSpec spec = read(wrapped ? *wrapped : config);
  spec.tied_head = false;
  spec.padding_token.reset();
  spec.drafter = {.state_width = config.size("target_hidden_size", ModelSpec::kMaxExtent, spec.hidden),
                  .head_rows = config.size("draft_vocab_size", ModelSpec::kMaxExtent, spec.vocabulary)};
  return spec;
}

struct DrafterFamily : Family {
  using Family::Family;

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    if (parameter.role == Role::state_norm)
      return {parameter.layer == kNoLayer ? "input_norm" : fmt::format("fc_norm.{}", parameter.layer)};
    std::vector<std::string> names = listed_or_usual({{Role::feature_projection, "fc"},
                                                      {Role::feature_norm, feature_norm()},
                                                      {Role::markov_embedding, "markov_head.markov_w1"},
                                                      {Role::markov_head, "markov_head.markov_w2"}},
                                                     parameter, expert);
    for (std::string& name : names) boost::erase_first(name, "model.");
    return names;
  }

  std::string usual_name(const std::string& stored) const override {
    return boost::replace_first_copy(
        stored.starts_with("model.") ? stored.substr(stored.find('.') + 1) : stored, "midlayer.",
        "layers.0.");
  }

  // How much to draft follows from measured acceptance, so a confidence head has no use.
  bool carries(const std::string& name, const ModelSpec& /*spec*/) const override {
    return name == "embed_tokens.weight" || name == "d2t" || name == "t2d" ||
           name.starts_with("confidence_head.") || name.starts_with("verifier_");
  }

  virtual std::string_view feature_norm() const { return "hidden_norm"; }
};

struct BlockDrafter : DrafterFamily {
  using DrafterFamily::DrafterFamily;

  // Older configurations have these fields at the top, and newer ones in `dflash_config`.
  ModelSpec read_block(ConfigReader& config, bool anchor_drafts) const {
    ModelSpec spec = read_drafter_layers(config, true);
    ConfigReader nested = config.section("dflash_config");
    const auto holder = [&](std::string_view key) -> ConfigReader& {
      return nested.has(key) ? nested : config;
    };
    for (const char* key : {"conv_kernel_size", "selector_rank", "projector_type"})
      holder(key).support_only(key, "null");
    for (const char* key : {"input_embedding_scale", "output_multiplier"})
      holder(key).support_only(key, "1, 1.0");
    config.support_only("markov_head_type", R"("vanilla")");

    spec.drafter->taps = config.has("aux_hidden_state_layer_ids")
                             ? read_taps(config, "aux_hidden_state_layer_ids", 0)
                             : read_taps(holder("target_layer_ids"), "target_layer_ids", 1);
    if (spec.drafter->taps.empty()) config.reject("target_layer_ids", "a list of the target's layers");
    spec.drafter->kind = BlockDrafting{
        .block = holder("block_size").size("block_size", ModelSpec::kMaxExtent),
        .mask_token = static_cast<int32_t>(std::clamp<int64_t>(
            holder("mask_token_id").integer("mask_token_id", -1), -1, ModelSpec::kMaxExtent)),
        .anchor_drafts =
            config.has("sample_from_anchor") ? config.flag("sample_from_anchor", false) : anchor_drafts,
        .markov_rank = config.integer("markov_rank", 0)};

    // Unless a field says otherwise, only the layers with a window are causal within the block.
    for (AttentionSpec& attention : attentions_of(spec)) {
      const bool usual = attention.window > 0 && !config.flag("sliding_window_non_causal", false);
      attention.sees_block =
          !(config.has("is_causal") ? config.flag("is_causal", usual) : nested.flag("causal", usual));
    }
    return spec;
  }
};

struct DFlash final : BlockDrafter {
  DFlash() : BlockDrafter("qwen3", "DFlashDraftModel") {}

  ModelSpec read_spec(ConfigReader& config) const override { return read_block(config, false); }
};

struct DSpark final : BlockDrafter {
  DSpark() : BlockDrafter("qwen3", "Qwen3DSparkModel") {}

  ModelSpec read_spec(ConfigReader& config) const override { return read_block(config, true); }
};

struct Eagle3 final : DrafterFamily {
  Eagle3() : DrafterFamily("llama", "LlamaForCausalLMEagle3") {}

  ModelSpec read_spec(ConfigReader& config) const override {
    constexpr const char* kTaps = "eagle_aux_hidden_state_layer_ids";
    ModelSpec spec = read_drafter_layers(config, false);
    ConfigReader nested = config.section("eagle_config");
    nested.support_only("use_aux_hidden_state", "true");
    spec.drafter->taps = read_taps(nested.has(kTaps) ? nested : config, kTaps, 0);
    spec.drafter->kind = EagleDrafting{.norms_each_state = config.flag("fc_norm", false),
                                       .norms_joined_states = config.flag("norm_before_fc", false),
                                       .norm_before_residual = config.flag("norm_before_residual", false),
                                       .feeds_back_normed = config.flag("norm_output", false)};
    return spec;
  }

  std::string_view feature_norm() const override { return "layers.0.hidden_norm"; }
};

struct Mtp final : Family {
  Mtp() : Family("mtp", "") {}

  ModelSpec read_spec(ConfigReader& config) const override { fail("{} is not a model", config.origin()); }

  std::vector<StoredPart> parts(const Parameter& parameter, const ModelSpec& spec) const override {
    std::vector<StoredPart> parts = parameter.layer == kNoLayer
                                        ? Family::parts(parameter, spec)
                                        : find_family("qwen3_5_moe_text", name()).parts(parameter, spec);
    for (StoredPart& part : parts) boost::replace_first(part.name, "model.", "mtp.");
    return parts;
  }

  std::vector<std::string> modules(const Parameter& parameter, int64_t expert) const override {
    return listed_or_usual({{Role::feature_projection, "mtp.fc"},
                            {Role::feature_norm, "mtp.pre_fc_norm_hidden"},
                            {Role::token_norm, "mtp.pre_fc_norm_embedding"}},
                           parameter, expert);
  }

  // Of several layers, only the first is used.
  bool carries(const std::string& name, const ModelSpec& /*spec*/) const override {
    return !name.starts_with("mtp.layers.0.");
  }
};

// Target id = row + d2t[row].
std::vector<int32_t> read_head_tokens(const StoredTensor& offsets, const ModelSpec& spec) {
  const int64_t rows = spec.drafter->head_rows;
  require(offsets.type_name == "I64" && offsets.shape == Shape{rows}, "{} must be {} 64-bit integers",
          offsets.origin, rows);
  std::vector<int32_t> tokens;
  for (int64_t row = 0, offset = 0; row < rows; ++row) {
    std::memcpy(&offset, offsets.bytes.data() + row * sizeof(offset), sizeof(offset));
    require(offset >= -row && offset < spec.vocabulary - row, "{} leads outside the vocabulary",
            offsets.origin);
    tokens.push_back(static_cast<int32_t>(row + offset));
  }
  return tokens;
}

}  // namespace

const Family* find_drafter_family(ConfigReader& config) {
  const auto named = [&](const std::string& kind) -> const Family* {
    if (kind == "dflash" || kind == "DFlashDraftModel") return adapters<DFlash>().front();
    if (kind == "dspark" || kind == "Qwen3DSparkModel") return &dspark_family();
    const bool is_eagle = kind == "eagle3" || kind.find("Eagle3") != std::string::npos;
    return is_eagle ? adapters<Eagle3>().front() : nullptr;
  };
  if (config.has(kWrapperKey)) {
    config.support_only(kWrapperKey, R"("dflash", "dspark", "eagle3")");
    return named(config.text(kWrapperKey));
  }
  for (const std::string& architecture : config.texts("architectures")) {
    if (const Family* family = named(architecture)) return family;
    if (architecture.ends_with("DraftModel") || architecture.ends_with("DSparkModel"))
      config.reject("architectures",
                    "DFlashDraftModel, Qwen3DSparkModel or LlamaForCausalLMEagle3, for a drafter");
  }
  return config.has("draft_vocab_size") ? named("eagle3")
                                        : nullptr;  // Its authors' own say LlamaForCausalLM.
}

const Family& dspark_family() { return *adapters<DSpark>().front(); }
const Family& mtp_family() { return *adapters<Mtp>().front(); }

ModelSpec mtp_spec(const ModelSpec& target) {
  ModelSpec spec = target;
  spec.tied_head = false;
  spec.layers = {
      *std::find_if(target.layers.rbegin(), target.layers.rend(), std::mem_fn(&LayerSpec::attends))};
  spec.drafter = {.kind = MtpDrafting{},
                  .taps = {DrafterSpec::kFinalState},
                  .state_width = spec.hidden,
                  .head_rows = spec.vocabulary};
  return spec;
}

void settle_drafter_tables(ModelSpec& spec, const TensorFiles& files) {
  DrafterSpec& drafter = *spec.drafter;
  const TensorFiles::Tensors& tensors = files.tensors();
  drafter.has_embedding = tensors.contains("embed_tokens.weight");
  drafter.has_head = tensors.contains("lm_head.weight") || drafter.head_rows < spec.vocabulary;
  if (drafter.head_rows == spec.vocabulary) return;
  require(tensors.contains("d2t"),
          "the drafter's head has only {} of {} tokens, but there is no tensor d2t to say which",
          drafter.head_rows, spec.vocabulary);
  drafter.head_tokens = read_head_tokens(tensors.at("d2t"), spec);
}

}  // namespace tonic
