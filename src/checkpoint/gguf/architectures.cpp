// The architectures of llama.cpp that Tonic reads and writes.

#include <cmath>

#include <fmt/format.h>

#include "checkpoint/gguf/traits.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kOriginalContextKey = "rope.scaling.original_context_length";
constexpr const char* kOriginalContextField = "original_max_position_embeddings";
constexpr const char* kPatternKey = "attention.sliding_window_pattern";

bool slides(const LayerSpec& layer) { return layer.attention().window > 0; }

// Of a pattern in which every so many layers one passes the test.
int64_t period_of(const ModelSpec& spec, bool (*test)(const LayerSpec&)) {
  return std::ranges::find_if(spec.layers, test) - spec.layers.begin() + 1;
}

// The key, if it is there, has a flag for each layer of that type, or else the period of the full layers.
void read_layer_flags(KeyReading& file, const char* key, const char* type) {
  if (!file.keys.has(key)) return;
  file.keys.keep(key);
  const Json flags = file.keys.notes()[key];
  const int64_t layers = file.fields["num_hidden_layers"];
  if (flags.is_array() && std::ssize(flags) < layers)
    file.keys.reject(key, "a list with an entry for each layer");
  for (int64_t i = 0; i < layers; ++i) {
    const bool is_of_type = flags.is_array() ? flags[i] == true : (i + 1) % file.size(key) != 0;
    file.fields["layer_types"].push_back(is_of_type ? type : "full_attention");
  }
}

void read_sliding_layers(KeyReading& file) { read_layer_flags(file, kPatternKey, "sliding_attention"); }

void read_head_share(KeyReading& file) {
  const int64_t head_dim =
      file.size("attention.key_length", file.size("embedding_length") / file.size("attention.head_count"));
  file.fields["partial_rotary_factor"] =
      static_cast<double>(file.size("rope.dimension_count", head_dim)) / head_dim;
}

int64_t write_rotary_width(KeyWriting& model) {
  const AttentionSpec& attention = attentions_of(model.spec).front();
  const int64_t width = attention.rotary.width(attention.head_dim);
  model.keys["rope.dimension_count"] = width;
  return width;
}

// Every Llama that has divisors has these settings but for the factor, which is the last divisor.
void read_llama3_stretching(KeyReading& file) {
  const std::vector<float> divisors = file.vector(kFrequencyDivisors);
  if (divisors.empty()) return;
  file.fields["rope_scaling"] = {{"rope_type", "llama3"},
                                 {"factor", divisors.back()},
                                 {"low_freq_factor", 1},
                                 {"high_freq_factor", 4},
                                 {kOriginalContextField, 8192}};
}

void read_llama(KeyReading& file) {
  if (file.keys.integer("expert_count", 0) != 0) file.family = "mixtral";
  read_llama3_stretching(file);
}

void read_olmo2(KeyReading& file) {
  if (file.fields.contains("sliding_window")) file.family = "olmo3";
  read_sliding_layers(file);
}

// The family's own defaults stretch the rotation, and older files do not say how.
void read_gpt_oss(KeyReading& file) {
  Json& scaling = file.fields["rope_scaling"];
  if (scaling.is_null()) scaling["rope_type"] = "default";
  if (scaling["rope_type"] == "yarn") scaling.emplace("truncate", false);
  read_sliding_layers(file);
}

// llama.cpp does not read this key, and leaves every fourth layer still. An export therefore does without it.
void read_smollm3(KeyReading& file) {
  constexpr const char* kRotatingKey = "attention.rope_pattern";
  if (!file.keys.has(kRotatingKey)) return;
  file.keys.keep(kRotatingKey);
  for (const Json& rotates : file.keys.notes()[kRotatingKey])
    file.fields["no_rope_layers"].push_back(rotates == true ? 1 : 0);
}

void read_granite(KeyReading& file) {
  file.keys.support_only("rope.scaling.finetuned", "true");  // Here false means that nothing rotates.
  file.keys.number("attention.scale");                       // Without it, llama.cpp and the family differ.
  read_llama3_stretching(file);
}

// Mistral Small has this architecture too, with queries that do not grow.
void read_mistral3(KeyReading& file) {
  file.fields.emplace("sliding_window", nullptr);
  read_llama3_stretching(file);
  Json& scaling = file.fields["rope_scaling"];
  if (const double slope = file.keys.number("rope.scaling.yarn_log_multiplier", 0); slope != 0) {
    scaling["mscale"] = 1;
    scaling["mscale_all_dim"] = slope;
  }
  if (!file.keys.has("attention.temperature_scale")) {
    file.family = "mistral";
    return;
  }
  scaling["llama_4_scaling_beta"] = file.keys.number("attention.temperature_scale");
  scaling[kOriginalContextField] = file.size(kOriginalContextKey, file.size("context_length"));
}

void write_mistral3(KeyWriting& model) {
  const QueryGrowth& growth = model.spec.layers.front().attention().query_growth;
  model.keys["attention.temperature_scale"] = growth.rate;
  model.keys[kOriginalContextKey] = growth.period;
  if (const Json& scaling = model.fields["rope_scaling"]; scaling.contains("mscale_all_dim"))
    model.keys["rope.scaling.yarn_log_multiplier"] = scaling["mscale_all_dim"];
}

void read_phi3(KeyReading& file) {
  read_head_share(file);
  file.fields[kOriginalContextField] = file.size(kOriginalContextKey, file.size("context_length"));
  if (!file.tensors.contains(kLongFactors)) return;
  file.fields["rope_scaling"] = {{"rope_type", "longrope"},
                                 {"short_factor", file.vector(kShortFactors)},
                                 {"long_factor", file.vector(kLongFactors)},
                                 {"attention_factor", file.keys.number("rope.scaling.attn_factor", 1)}};
}

void write_phi3(KeyWriting& model) {
  write_rotary_width(model);
  const auto* scaling = std::get_if<LongScaling>(&model.spec.layers.front().attention().rotary.scaling);
  if (scaling == nullptr) return;
  model.keys[kOriginalContextKey] = scaling->original_context;
  model.keys["rope.scaling.attn_factor"] = scaling->amplitude;
}

// Zero stands for no cap.
void read_logit_cap(KeyReading& file, double usual) {
  if (const double cap = file.keys.number("final_logit_softcapping", usual); cap != 0)
    file.fields["final_logit_softcapping"] = cap;
}

void write_logit_cap(KeyWriting& model) {
  model.keys["final_logit_softcapping"] = std::isfinite(model.spec.logit_cap) ? model.spec.logit_cap : 0.0;
}

// No key has the scale of the scores. llama.cpp knows by its depth the one model that has another.
void read_gemma3(KeyReading& file) {
  constexpr int64_t kLayersOf27B = 62;
  file.fields["query_pre_attn_scalar"] =
      file.size("block_count") == kLayersOf27B
          ? file.size("embedding_length") / file.size("attention.head_count")
          : file.size("attention.key_length");
  file.fields.emplace("sliding_window", nullptr);
  read_sliding_layers(file);
  read_logit_cap(file, 0);
}

void write_gemma3(KeyWriting& model) {
  model.keys[kPatternKey] = period_of(model.spec, [](const LayerSpec& layer) { return !slides(layer); });
  write_logit_cap(model);
}

// Of a key that may have a number for each layer. The tensors' shapes check those between.
std::pair<int64_t, int64_t> first_and_last(KeyReading& file, const char* key) {
  const std::vector<int64_t> values = file.keys.integers(key);
  if (values.empty()) file.keys.reject(key, "a whole number, or one for each layer");
  return {values.front(), values.back()};
}

// The first layer slides and the last is full. Keys without "_swa" are the full layers'.
void read_gemma4(KeyReading& file) {
  Json& fields = file.fields;
  read_sliding_layers(file);
  read_logit_cap(file, 30);
  fields["global_head_dim"] = file.size("attention.key_length");
  fields["head_dim"] = file.size("attention.key_length_swa");
  const auto [sliding_heads, full_heads] = first_and_last(file, "attention.head_count_kv");
  fields["num_key_value_heads"] = sliding_heads;
  fields["num_global_key_value_heads"] = full_heads;
  const auto [first_width, last_width] = first_and_last(file, "feed_forward_length");
  fields["intermediate_size"] = first_width;
  fields["use_double_wide_mlp"] = last_width != first_width;
  fields["vocab_size_per_layer_input"] = fields["vocab_size"].get<int64_t>();

  const Json& types = fields["layer_types"];
  const auto first_full =
      std::distance(types.begin(), std::find(types.begin(), types.end(), "full_attention"));
  const auto has = [&](const char* module) {
    return file.tensors.contains(fmt::format("blk.{}.{}.weight", first_full, module));
  };
  fields["attention_k_eq_v"] = !has("attn_v") && !has("attn_qkv");

  fields["num_experts"] = file.keys.integer("expert_count", 0);
  fields["enable_moe_block"] = fields["num_experts"] != 0;
  fields["top_k_experts"] = file.keys.integer("expert_used_count", 0);

  const std::vector<float> divisors = file.vector(kFrequencyDivisors);
  fields["rope_parameters"]["full_attention"] = {
      {"rope_type", "proportional"},
      {"rope_theta", file.keys.number("rope.freq_base")},
      {"partial_rotary_factor",
       divisors.empty() ? 1 : static_cast<double>(std::ranges::count(divisors, 1.0F)) / divisors.size()}};
  fields.erase("rope_theta");
}

void write_gemma4(KeyWriting& model) {
  const ModelSpec& spec = model.spec;
  Json& keys = model.keys;
  int64_t shared = 0;
  for (const LayerSpec& layer : spec.layers) {
    const AttentionSpec& attention = layer.attention();
    const FeedForwardSpec& network = layer.feed_forward;
    keys[kPatternKey].push_back(slides(layer));
    keys["attention.head_count_kv"].push_back(attention.kv_heads);
    keys["feed_forward_length"].push_back(network.shared ? network.shared->intermediate
                                                         : network.intermediate);
    const std::string suffix = slides(layer) ? "_swa" : "";
    for (const char* key : {"attention.key_length", "attention.value_length", "rope.dimension_count"})
      keys[key + suffix] = attention.head_dim;
    keys["rope.freq_base" + suffix] = attention.rotary.theta;
    shared += attention.kv_source ? 1 : 0;
  }
  for (const LayerSpec& layer : std::span(spec.layers).last(shared)) {
    require(layer.attention().kv_source == std::ssize(spec.layers) - shared - (slides(layer) ? 2 : 1),
            "GGUF cannot hold this model's num_kv_shared_layers, since llama.cpp needs a sliding layer and "
            "then a "
            "full one just before them");
  }
  keys["embedding_length_per_layer_input"] = spec.layer_input_width;
  if (const auto& router = spec.layers.front().feed_forward.router)
    keys["expert_used_count"] = router->active;
  write_logit_cap(model);
}

// Text has the same position on each axis, so the sections of the rotation do not matter.
void read_qwen_hybrid(KeyReading& file) {
  file.keys.keep("rope.dimension_sections");
  read_head_share(file);
  read_layer_flags(file, "attention.recurrent_layers", "linear_attention");
  file.fields["linear_value_head_dim"] = file.size("ssm.inner_size") / file.size("ssm.time_step_rank");
}

void write_qwen_hybrid(KeyWriting& model) {
  const Json& fields = model.fields;
  require(fields["linear_key_head_dim"] == fields["linear_value_head_dim"],
          "GGUF cannot hold this model's linear_value_head_dim, since llama.cpp needs it to be "
          "linear_key_head_dim");
  model.keys["ssm.inner_size"] =
      fields["linear_value_head_dim"].get<int64_t>() * fields["linear_num_value_heads"].get<int64_t>();
  model.keys["full_attention_interval"] =
      period_of(model.spec, [](const LayerSpec& layer) { return layer.attends(); });

  // The pairs go to three axes in turn, and llama.cpp would leave still any that their sections lack.
  const int64_t pairs = write_rotary_width(model) / 2;
  model.keys["rope.dimension_sections"] = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
}

GgufArchitecture::Traits qwen_hybrid(std::string_view name, std::string_view family,
                                     std::vector<RoleModule> modules = {}) {
  modules.emplace_back(Role::feed_forward_norm, "post_attention_norm");
  return {.name = name,
          .families = {family},
          .key_fields = {{"ssm.conv_kernel", "linear_conv_kernel_dim"},
                         {"ssm.state_size", "linear_key_head_dim"},
                         {"ssm.group_count", "linear_num_key_heads"},
                         {"ssm.time_step_rank", "linear_num_value_heads"},
                         {"full_attention_interval", "full_attention_interval"},
                         {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"}},
          .modules = std::move(modules),
          .read = read_qwen_hybrid,
          .write = write_qwen_hybrid};
}

const std::vector<GgufArchitecture::Traits>& known_architectures() {
  static const std::vector<RoleModule> kFused = {{Role::qkv, "attn_qkv"}, {Role::gate_up, "ffn_up"}};
  static const std::vector<GgufArchitecture::Traits> kAll = {
      {.name = "llama",
       .families = {"llama", "mistral", "mixtral"},
       .read = read_llama,
       .rotates_neighbours = true},
      {.name = "mistral3",
       .families = {"ministral3"},
       .read = read_mistral3,
       .write = write_mistral3,
       .rotates_neighbours = true},
      {.name = "smollm3", .families = {"smollm3"}, .read = read_smollm3, .rotates_neighbours = true},
      {.name = "granite",
       .families = {"granite"},
       .key_fields = {{"attention.scale", "attention_multiplier"},
                      {"embedding_scale", "embedding_multiplier"},
                      {"residual_scale", "residual_multiplier"},
                      {"logit_scale", "logits_scaling"}},
       .read = read_granite,
       .rotates_neighbours = true},
      {.name = "qwen2", .families = {"qwen2"}},
      {.name = "qwen3", .families = {"qwen3"}},
      {.name = "qwen3moe",
       .families = {"qwen3_moe"},
       .read = [](KeyReading& file) { file.fields["norm_topk_prob"] = true; }},
      qwen_hybrid("qwen3next", "qwen3_next",
                  {{Role::delta_in, "attn_qkv"},
                   {Role::delta_in, "attn_qkv"},
                   {Role::delta_in, "attn_qkv"},
                   {Role::delta_in, "attn_gate"},
                   {Role::delta_gates, "ssm_ba"}}),
      qwen_hybrid("qwen35", "qwen3_5_text"),
      qwen_hybrid("qwen35moe", "qwen3_5_moe_text"),
      {.name = "gemma3",
       .families = {"gemma3_text"},
       .read = read_gemma3,
       .write = write_gemma3,
       .has_window = true},
      {.name = "gemma4",
       .families = {"gemma4_text", "gemma4_unified_text"},
       .key_fields = {{"attention.shared_kv_layers", "num_kv_shared_layers"},
                      {"embedding_length_per_layer_input", "hidden_size_per_layer_input"}},
       .modules = {{Role::shared_gate_up, "ffn_gate"},
                   {Role::shared_gate_up, "ffn_up"},
                   {Role::shared_down, "ffn_down"}},
       .read = read_gemma4,
       .write = write_gemma4,
       .has_window = true,
       .joins_experts = true},
      {.name = "phi3",
       .families = {"phi3"},
       .modules = kFused,
       .read = read_phi3,
       .write = write_phi3,
       .has_window = true},
      {.name = "olmo",
       .families = {"olmo"},
       .write = [](KeyWriting& model) { model.fields["layer_norm_epsilon"] = model.spec.norm_eps; },
       .rotates_neighbours = true},
      {.name = "olmo2",
       .families = {"olmo2", "olmo3"},
       .modules = {{Role::attention_norm, "post_attention_norm"}, {Role::feed_forward_norm, "post_ffw_norm"}},
       .read = read_olmo2,
       .has_window = true},
      {.name = "olmoe", .families = {"olmoe"}},
      {.name = "gpt-oss",
       .families = {"gpt_oss"},
       .modules = {{Role::feed_forward_norm, "post_attention_norm"}},
       .read = read_gpt_oss,
       .write =
           [](KeyWriting& model) {
             model.keys["expert_feed_forward_length"] = model.fields["intermediate_size"];
           },
       .has_window = true},
      {.name = "gpt2",
       .families = {"gpt2"},
       .key_fields = {{"feed_forward_length", "n_inner"}},
       .modules = kFused}};
  return kAll;
}

}  // namespace

GgufArchitecture GgufArchitecture::named(const Json& metadata, const std::string& origin) {
  const std::string name = ConfigReader(metadata, origin).text("general.architecture");
  std::vector<std::string_view> names;
  for (const Traits& traits : known_architectures()) {
    if (traits.name == name) return GgufArchitecture(traits);
    names.push_back(traits.name);
  }
  fail("{}: general.architecture is \"{}\", but the supported ones are {}", origin, name,
       fmt::join(names, ", "));
}

GgufArchitecture GgufArchitecture::of(const ModelConfig& config) {
  const std::string_view family = config.family->text_model().saved_as().name();
  for (const Traits& traits : known_architectures()) {
    if (std::ranges::count(traits.families, family) > 0) return GgufArchitecture(traits);
  }
  fail("GGUF has no architecture for {}", family);
}

}  // namespace tonic
