#include "checkpoint/gguf/architecture.h"

#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {

struct GgufArchitecture::Traits {
  std::string_view name;
  std::array<std::string_view, 3> families;  // The usual one first.
  bool rotates_neighbours = false;           // So each head's two halves of queries and keys alternate.
  std::string_view attention_norm = "attn_norm";
  std::string_view feed_forward_norm = "ffn_norm";
};

namespace {

constexpr GgufArchitecture::Traits kArchitectures[] = {
    {"llama", {"llama", "mistral", "mixtral"}, true},
    {"qwen2", {"qwen2"}},
    {"qwen3", {"qwen3"}},
    {"qwen3moe", {"qwen3_moe"}},
    {"olmo", {"olmo"}, true},
    {"olmo2", {"olmo2", "olmo3"}, false, "post_attention_norm", "post_ffw_norm"},
    {"olmoe", {"olmoe"}},
    {"gpt-oss", {"gpt_oss"}, false, "attn_norm", "post_attention_norm"},
    {"gpt2", {"gpt2"}},
};

// Keys, after the architecture's name, that are fields of config.json.
constexpr std::pair<std::string_view, std::string_view> kKeyFields[] = {
    {"block_count", "num_hidden_layers"},
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_count", "num_local_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.layer_norm_epsilon", "layer_norm_epsilon"},
    {"attention.clamp_kqv", "clip_qkv"},
    {"attention.sliding_window", "sliding_window"},
    {"rope.freq_base", "rope_theta"},
    {"rope.freq_base_swa", "rope_parameters/sliding_attention/rope_theta"},
    {"rope.scaling.type", "rope_scaling/rope_type"},
    {"rope.scaling.factor", "rope_scaling/factor"},
    {"rope.scaling.original_context_length", "rope_scaling/original_max_position_embeddings"},
    {"rope.scaling.yarn_beta_fast", "rope_scaling/beta_fast"},
    {"rope.scaling.yarn_beta_slow", "rope_scaling/beta_slow"},
    {"rope.scaling.yarn_truncate", "rope_scaling/truncate"},
    {"rope.scaling.yarn_attn_factor", "rope_scaling/attention_factor"},
};

// The first two must be a head's size. The others say nothing that the tensors do not.
constexpr std::string_view kOtherKeys[] = {"attention.value_length", "rope.dimension_count", "vocab_size",
                                           "rope.scaling.finetuned"};

constexpr std::string_view kWindowPattern = "attention.sliding_window_pattern";

Json fields_in(const Json& metadata, std::string_view architecture, const std::string& origin) {
  const std::string prefix = fmt::format("{}.", architecture);
  Json fields = Json::object();
  for (const auto& [key, value] : metadata.items()) {
    if (!key.starts_with(prefix)) continue;
    const std::string_view name = std::string_view(key).substr(prefix.size());
    const auto* known = std::ranges::find(kKeyFields, name, [](const auto& one) { return one.first; });
    if (known != std::end(kKeyFields)) {
      require(!value.is_array(), "{}: key {} differs from layer to layer, which is not supported", origin,
              key);
      fields[Json::json_pointer(fmt::format("/{}", known->second))] = value;
    } else if (name == kWindowPattern && value.is_array()) {
      for (const Json& slides : value)
        fields["layer_types"].push_back(slides == true ? "sliding_attention" : "full_attention");
    } else {
      require(std::ranges::count(kOtherKeys, name) > 0, "{}: key {} is not supported", origin, key);
    }
  }
  if (fields.contains("rope_scaling") && fields["rope_scaling"].value("rope_type", Json("none")) == "none")
    fields.erase("rope_scaling");
  return fields;
}

std::vector<float> values_in(const StoredTensor& vector) {
  require(vector.shape.size() == 1 && vector.type == StoredType::f32, "{} is not a vector of F32",
          vector.origin);
  std::vector<float> values(vector.shape[0]);
  vector.read(0, std::ssize(values), values.data());
  return values;
}

}  // namespace

Shape GgufTensor::shape() const {
  Shape shape = parts.front().shape;
  if (is_stack) shape.insert(shape.begin(), std::ssize(parts));
  return shape;
}

GgufArchitecture GgufArchitecture::named(const Json& metadata, const std::string& origin) {
  const std::string name = ConfigReader(metadata, origin).text("general.architecture");
  std::vector<std::string_view> names;
  for (const Traits& traits : kArchitectures) {
    if (traits.name == name) return GgufArchitecture(traits);
    names.push_back(traits.name);
  }
  fail("{}: general.architecture is \"{}\", but the supported ones are {}", origin, name,
       fmt::join(names, ", "));
}

GgufArchitecture GgufArchitecture::of(const ModelConfig& config) {
  const std::string_view family = config.family->text_model().saved_as().name();
  for (const Traits& traits : kArchitectures) {
    if (std::ranges::count(traits.families, family) > 0) return GgufArchitecture(traits);
  }
  fail("GGUF has no architecture for {}", family);
}

ModelConfig GgufArchitecture::read_config(const Json& metadata, const TensorFiles::Tensors& tensors,
                                          const std::string& origin) const {
  Json fields = fields_in(metadata, traits_->name, origin);
  std::string_view family = traits_->families[0];
  if (family == "llama" && fields.value("num_local_experts", Json(0)) != 0) family = "mixtral";
  if (family == "olmo2" && fields.contains("sliding_window")) family = "olmo3";
  if (family == "gpt2") fields["n_inner"] = fields["intermediate_size"];
  if (family == "qwen3_moe") fields["norm_topk_prob"] = true;
  if (family == "gpt_oss") {  // Its own defaults stretch the rotation, and older files do not say how.
    if (!fields.contains("rope_scaling")) fields["rope_scaling"]["rope_type"] = "default";
    if (fields["rope_scaling"]["rope_type"] == "yarn") fields["rope_scaling"].emplace("truncate", false);
  }

  const auto embedding = tensors.find("token_embd.weight");
  require(embedding != tensors.end(), "{} has no tensor token_embd.weight", origin);
  fields["vocab_size"] = embedding->second.shape.front();
  fields["pad_token_id"] = nullptr;
  fields["tie_word_embeddings"] = !tensors.contains("output.weight");
  fields["attention_bias"] = tensors.contains("blk.0.attn_output.bias");
  fields["mlp_bias"] = tensors.contains("blk.0.ffn_down.bias");

  // Every Llama that has divisors has these settings but for the factor, which is the last divisor.
  const auto stretching = tensors.find(kFrequencyDivisors);
  const std::vector<float> divisors =
      stretching != tensors.end() ? values_in(stretching->second) : std::vector<float>{};
  if (!divisors.empty()) {
    fields["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", divisors.back()},
                              {"low_freq_factor", 1},
                              {"high_freq_factor", 4},
                              {"original_max_position_embeddings", 8192}};
  }
  ConfigReader reader(fields, origin + ", read as a config.json");
  ModelConfig config = read_model_fields(find_family(family, origin), reader);

  const auto are_close = [](float a, float b) { return std::abs(a - b) <= 1e-4F * b; };
  require(std::ranges::equal(divisors, frequency_divisors(config.spec), are_close),
          "{}: tensor {} is not Llama 3's stretching, and no other is supported", origin, kFrequencyDivisors);
  const int64_t head_dim = config.spec.layers.front().attention().head_dim;
  for (const std::string_view name : std::span(kOtherKeys).first(2)) {
    const std::string key = fmt::format("{}.{}", traits_->name, name);
    require(metadata.value(key, Json(head_dim)) == head_dim,
            "{}: key {} is not the heads' size of {}, which is not supported", origin, key, head_dim);
  }
  return config;
}

std::vector<float> GgufArchitecture::frequency_divisors(const ModelSpec& spec) {
  const AttentionSpec& attention = spec.layers.front().attention();
  if (!std::holds_alternative<Llama3Scaling>(attention.rotary.scaling)) return {};
  const std::vector<double> usual = rotary_frequencies({attention.rotary.theta}, attention.head_dim);
  const std::vector<double> stretched = rotary_frequencies(attention.rotary, attention.head_dim);
  std::vector<float> divisors(usual.size());
  std::ranges::transform(usual, stretched, divisors.begin(), std::divides{});
  return divisors;
}

Json GgufArchitecture::metadata_of(const ModelConfig& config) const {
  const ModelSpec& spec = config.spec;
  const AttentionSpec& attention = spec.layers.front().attention();
  Json fields = model_fields(config);
  fields.update({{"num_hidden_layers", spec.layers.size()},
                 {"max_position_embeddings", spec.context},
                 {"hidden_size", spec.hidden},
                 {"num_attention_heads", attention.heads},
                 {"head_dim", attention.head_dim}});
  if (fields.contains("n_inner")) fields["intermediate_size"] = fields["n_inner"];
  if (fields.contains("num_experts")) fields["num_local_experts"] = fields["num_experts"];
  if (traits_->name == "gpt-oss") fields["moe_intermediate_size"] = fields["intermediate_size"];
  if (traits_->name == "olmo") fields["layer_norm_epsilon"] = spec.norm_eps;
  if (traits_->name != "olmo2" && traits_->name != "gpt-oss") fields.erase("sliding_window");
  const Json kind = fields["rope_scaling"].is_object() ? fields["rope_scaling"]["rope_type"] : Json();
  if (kind != "linear" && kind != "yarn") fields.erase("rope_scaling");

  Json metadata = {{"general.architecture", traits_->name}};
  const auto put = [&](std::string_view key, const Json& value) {
    metadata[fmt::format("{}.{}", traits_->name, key)] = value;
  };
  for (const auto& [key, field] : kKeyFields) {
    const Json::json_pointer place(fmt::format("/{}", field));
    if (fields.contains(place) && !fields[place].is_null()) put(key, fields[place]);
  }
  put("attention.value_length", attention.head_dim);
  put("vocab_size", spec.vocabulary);
  return metadata;
}

std::vector<StoredPart> GgufArchitecture::parts(const Family& family, const Parameter& parameter,
                                                const ModelSpec& spec) const {
  std::vector<StoredPart> parts = family.saved_as().Family::parts(parameter, spec);
  if (parameter.role != Role::qkv || !traits_->rotates_neighbours) return parts;
  for (StoredPart& part : std::span(parts).first(2)) {
    part.interleaved_rows = part.rows;
    part.group_rows = spec.layers[parameter.layer].attention().head_dim;
  }
  return parts;
}

std::string GgufArchitecture::module_of(const Parameter& parameter, size_t segment) const {
  const auto in_block = [&](std::string_view module) {
    return fmt::format("blk.{}.{}{}", parameter.layer, module, parameter.routed ? "_exps" : "");
  };
  switch (parameter.role) {
    case Role::embedding:
      return "token_embd";
    case Role::positions:
      return "position_embd";
    case Role::final_norm:
      return "output_norm";
    case Role::head:
      return "output";
    case Role::attention_norm:
      return in_block(traits_->attention_norm);
    case Role::feed_forward_norm:
      return in_block(traits_->feed_forward_norm);
    case Role::qkv:
      return in_block(traits_->name == "gpt2" ? "attn_qkv"
                                              : std::array{"attn_q", "attn_k", "attn_v"}[segment]);
    case Role::q_norm:
      return in_block("attn_q_norm");
    case Role::k_norm:
      return in_block("attn_k_norm");
    case Role::sinks:
      return in_block("attn_sinks");
    case Role::attention_out:
      return in_block("attn_output");
    case Role::router:
      return in_block("ffn_gate_inp");
    case Role::gate_up:
      return in_block(segment + 1 < parameter.segments.size() ? "ffn_gate" : "ffn_up");
    case Role::down:
      return in_block("ffn_down");
    default:
      fail("GGUF has no tensor for {}", parameter.name());
  }
}

std::vector<GgufTensor> GgufArchitecture::tensors(const ModelConfig& config) const {
  const ParameterTable table(config.spec);
  std::vector<GgufTensor> tensors;
  for (int index = 0; index < table.size(); ++index) {
    const Parameter& parameter = table[index];
    const std::vector<StoredPart> all = parts(*config.family, parameter, config.spec);
    const size_t segments = all.size() / parameter.experts;
    for (size_t segment = 0; segment < segments; ++segment) {
      const char* suffix = parameter.kind == ParameterKind::bias ? ".bias" : ".weight";
      tensors.push_back({module_of(parameter, segment) + suffix, index, {}, parameter.routed});
      for (size_t part = segment; part < all.size(); part += segments)
        tensors.back().parts.push_back(all[part]);
    }
  }
  return tensors;
}

}  // namespace tonic
