#include "checkpoint/presets.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "checkpoint/families/drafters.h"
#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

struct Preset {
  std::string_view name;
  std::string_view family;
  int64_t hidden, layers, heads, kv_heads, intermediate, vocabulary, context;
  bool tied;

  // For families with experts.
  int64_t experts = 8;
  int64_t active_experts = 2;
  bool mxfp4_experts = false;

  int64_t head_dim = 0;  // Zero shares out the hidden size.

  std::string_view other_fields = "{}";
};

constexpr std::string_view kQwen35Fields = R"({"linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "rope_theta": 1e7})";

constexpr Preset kPresets[] = {
    {"tiny", "llama", 256, 4, 8, 4, 512, 1000, 512, true},
    {"small", "olmo2", 768, 12, 12, 12, 2048, 50304, 2048, true},
    {"medium", "olmo2", 1536, 24, 12, 12, 8192, 50304, 4096, false},
    {"large", "olmo2", 4096, 32, 32, 32, 11008, 50304, 8192, false},
    {"xlarge", "olmo2", 5120, 40, 40, 40, 13824, 50304, 8192, false},
    {"llama-1b", "llama", 2048, 16, 32, 8, 8192, 128256, 8192, true},
    {"llama-8b", "llama", 4096, 32, 32, 8, 14336, 128256, 8192, false},
    {"qwen3-0.6b", "qwen3", 1024, 28, 16, 8, 3072, 151936, 40960, true, 8, 2, false, 128},
    {"qwen3-8b", "qwen3", 4096, 36, 32, 8, 12288, 151936, 40960, false},
    {"qwen3-30b-a3b", "qwen3_moe", 2048, 48, 32, 4, 768, 151936, 40960, false, 128, 8, false, 128},
    {"gpt-oss-20b", "gpt_oss", 2880, 24, 64, 8, 2880, 201088, 131072, false, 32, 4, true, 64},
    {"qwen3.5-0.8b", "qwen3_5_text", 1024, 24, 8, 2, 3584, 248320, 262144, true, 8, 2, false, 256,
     R"({"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "rope_theta": 1e7})"},
    {"qwen3.5-9b", "qwen3_5_text", 4096, 32, 16, 4, 12288, 248320, 262144, false, 8, 2, false, 256,
     kQwen35Fields},
    {"qwen3.5-35b-a3b", "qwen3_5_moe_text", 2048, 40, 16, 2, 512, 248320, 262144, false, 256, 8, false, 256,
     kQwen35Fields},
    {"gemma3-1b", "gemma3_text", 1152, 26, 4, 1, 6912, 262144, 32768, true, 8, 2, false, 256,
     R"({"sliding_window": 512})"},
    {"gemma4-31b", "gemma4_text", 5376, 60, 32, 16, 21504, 262144, 262144, true, 8, 2, false, 256,
     R"({"sliding_window": 1024, "attention_k_eq_v": true, "num_global_key_value_heads": 4, "final_logit_softcapping": 30})"},
};

const Preset& find_preset(std::string_view name) {
  require(is_preset(name), "there is no preset \"{}\": choose from {}", name, preset_names());
  return *std::ranges::find(kPresets, name, &Preset::name);
}

// Whatever the overrides leave out follows from them as it does in the preset: heads share out the hidden
// size, say. Each family reads the fields that it has.
Json fields_of(const Preset& preset, const Json& overrides, const std::string& origin) {
  ConfigReader chosen(overrides, origin);
  const auto size = [&](const char* key, int64_t fallback) {
    return chosen.size(key, ModelSpec::kMaxExtent, fallback);
  };
  const int64_t hidden = size("hidden_size", preset.hidden);
  const int64_t heads = size("num_attention_heads", preset.heads);
  require(preset.head_dim > 0 || chosen.has("head_dim") || hidden % heads == 0,
          "{}: hidden_size {} is not a multiple of num_attention_heads {}", origin, hidden, heads);

  const int64_t head_dim = size("head_dim", preset.head_dim > 0 ? preset.head_dim : hidden / heads);
  size("num_key_value_heads", preset.kv_heads == preset.heads ? heads : preset.kv_heads);
  size("shared_expert_intermediate_size",
       size("moe_intermediate_size", size("intermediate_size", preset.intermediate)));
  size("num_experts", size("num_local_experts", preset.experts));
  Json fields = {{"vocab_size", preset.vocabulary},
                 {"num_hidden_layers", preset.layers},
                 {"max_position_embeddings", preset.context},
                 {"tie_word_embeddings", preset.tied},
                 {"num_experts_per_tok", preset.active_experts},
                 {"pad_token_id", nullptr},
                 {"query_pre_attn_scalar", head_dim},
                 {"attention_multiplier", 1 / std::sqrt(head_dim)},
                 {"global_head_dim", 2 * head_dim},
                 {"hidden_size_per_layer_input", 0},
                 {"linear_num_key_heads", heads},
                 {"linear_num_value_heads", heads},
                 {"linear_key_head_dim", ceil_div(3 * head_dim, 4)},
                 {"linear_value_head_dim", 2 * ceil_div(3 * head_dim, 4)}};
  fields.update(parse_json(preset.other_fields, preset.name));
  fields.update(chosen.notes());
  fields.update(overrides);
  fields["num_local_experts"] = chosen.notes().at("num_experts");
  return fields;
}

}  // namespace

bool is_preset(std::string_view name) { return std::ranges::count(kPresets, name, &Preset::name) > 0; }

std::string preset_names() {
  std::vector<std::string_view> names;
  for (const Preset& preset : kPresets) names.push_back(preset.name);
  return fmt::to_string(fmt::join(names, ", "));
}

const Family& preset_family(std::string_view name) { return find_family(find_preset(name).family, name); }

ModelConfig preset_config(std::string_view name, const Family& family, const Json* overrides,
                          const std::string& origin) {
  const Json changes = overrides != nullptr ? *overrides : Json::object();
  const Json fields = fields_of(find_preset(name), changes, origin);
  ConfigReader reader(fields, origin);
  ModelConfig config = read_model_fields(family.text_model().saved_as(), reader);
  for (const auto& change : changes.items()) {
    require(reader.was_read(change.key()), "{}: {} has no field \"{}\": choose from {}", origin,
            config.family->name(), change.key(),
            fmt::join(ConfigReader(*config.fields, origin).keys(), ", "));
  }
  // Overrides may leave the experts with rows that fill no whole blocks.
  config.encodings = encode_projections(config.spec, [&](const Parameter& parameter) {
    const bool fits = parameter.routed && parameter.cols % kMxfp4.group_cols == 0;
    return fits && find_preset(name).mxfp4_experts ? kMxfp4 : Encoding{};
  });
  return config;
}

// The taps are spread evenly from the first layer's output to the last's. The mask token is one that is least
// likely to have a meaning already.
ModelConfig block_drafter_config(const ModelSpec& target, const BlockDrafterSize& size) {
  constexpr int64_t kTaps = 5;
  const AttentionSpec& attention = attentions_of(target).front();
  const FeedForwardSpec& feed_forward = target.layers.back().feed_forward;
  const int64_t layers = std::ssize(target.layers);
  const int64_t taps = std::min(kTaps, layers);
  std::vector<int64_t> tapped;
  for (int64_t tap = 1; tap <= taps; ++tap) tapped.push_back(tap * layers / taps - 1);
  Json json = {{"vocab_size", target.vocabulary},
               {"hidden_size", target.hidden},
               {"intermediate_size", feed_forward.router ? 3 * target.hidden : feed_forward.intermediate},
               {"num_hidden_layers", size.layers},
               {"num_attention_heads", attention.heads},
               {"num_key_value_heads", attention.kv_heads},
               {"head_dim", attention.head_dim},
               {"max_position_embeddings", target.context},
               {"rope_theta", 1e6},
               {"block_size", size.block},
               {"target_layer_ids", tapped},
               {"mask_token_id", target.vocabulary - 1},
               {"markov_rank", size.markov_rank}};
  if (size.window > 0) {
    json["sliding_window"] = size.window;
    json["layer_types"] = std::vector<std::string>(size.layers, "sliding_attention");
  }
  ConfigReader fields(json, "the drafter");
  ModelConfig config = read_model_fields(dspark_family(), fields);
  config.spec.drafter->has_embedding = config.spec.drafter->has_head = true;
  config.other_fields = std::make_shared<const Json>(Json{{"num_target_layers", layers},
                                                          {"markov_head_type", "vanilla"},
                                                          {"enable_confidence_head", false},
                                                          {"use_sliding_window", size.window > 0}});
  return config;
}

}  // namespace tonic
