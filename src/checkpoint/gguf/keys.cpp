// Between a file's keys and the fields of a config.json.

#include <cmath>

#include <fmt/format.h>

#include "checkpoint/gguf/traits.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr KeyField kKeyFields[] = {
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

// These say nothing that the other keys and the tensors do not.
constexpr std::string_view kRedundantKeys[] = {"attention.value_length",
                                               "attention.value_length_swa",
                                               "rope.dimension_count",
                                               "rope.dimension_count_swa",
                                               "vocab_size",
                                               "rope.scaling.finetuned"};

// Calls visit(key, place), with the place of the key's field.
void for_each_key_field(const GgufArchitecture::Traits& traits, const auto& visit) {
  for (const auto table : {std::span<const KeyField>(kKeyFields), std::span(traits.key_fields)}) {
    for (const auto& [key, field] : table)
      visit(std::string(key), Json::json_pointer(fmt::format("/{}", field)));
  }
}

Json keys_of(const GgufArchitecture::Traits& traits, const Json& metadata) {
  const std::string prefix = fmt::format("{}.", traits.name);
  Json keys = Json::object();
  for (const auto& [key, value] : metadata.items()) {
    if (key.starts_with(prefix)) keys[key.substr(prefix.size())] = value;
  }
  return keys;
}

void read_usual_fields(const GgufArchitecture::Traits& traits, const Json& keys, KeyReading& file) {
  Json& fields = file.fields;
  for_each_key_field(traits, [&](const std::string& key, const Json::json_pointer& place) {
    if (!keys.contains(key) || keys[key].is_array()) return;
    file.keys.keep(key);
    fields[place] = keys[key];
  });
  if (fields.contains("rope_scaling") && fields["rope_scaling"].value("rope_type", Json("none")) == "none")
    fields.erase("rope_scaling");
  if (fields.value("sliding_window", Json()) == 0) fields.erase("sliding_window");

  // The last few blocks may only guess at further tokens, for speculation.
  constexpr const char* kPredictingLayers = "nextn_predict_layers";
  const int64_t blocks = file.keys.size("block_count", ModelSpec::kMaxLayers);
  const int64_t predicting = file.keys.integer(kPredictingLayers, 0);
  if (predicting < 0 || predicting >= blocks) file.keys.reject(kPredictingLayers, "fewer than the blocks");
  fields["num_hidden_layers"] = blocks - predicting;

  fields["pad_token_id"] = nullptr;
  fields["tie_word_embeddings"] = !file.tensors.contains("output.weight");
  fields["attention_bias"] = file.tensors.contains("blk.0.attn_output.bias");
  fields["mlp_bias"] = file.tensors.contains("blk.0.ffn_down.bias");
}

// The fields were inferred from these, which may say more than fields can.
void require_rotary_tensors(const KeyReading& file, const ModelSpec& spec, const std::string& origin) {
  RotaryTensors expected = gguf_rotary_tensors(spec);
  const auto are_close = [](float a, float b) { return std::abs(a - b) <= 1e-4F * b; };
  for (const char* name : {kFrequencyDivisors, kLongFactors, kShortFactors}) {
    require(std::ranges::equal(file.vector(name), expected[name], are_close),
            "{}: tensor {} stretches the rotation in a way that is not supported", origin, name);
  }
}

void require_head_sizes(const Json& keys, const ModelSpec& spec, const std::string& origin_of_keys) {
  for (const AttentionSpec& attention : attentions_of(spec)) {
    const auto require_size = [&](std::string key, int64_t size) {
      if (attention.window > 0 && keys.contains(key + "_swa")) key += "_swa";
      require(keys.value(key, Json(size)) == size, "{}{} is not {}, which is not supported", origin_of_keys,
              key, size);
    };
    require_size("attention.value_length", attention.head_dim);
    require_size("rope.dimension_count", attention.rotary.width(attention.head_dim));
  }
}

}  // namespace

std::vector<float> KeyReading::vector(const std::string& name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) return {};
  const StoredTensor& tensor = found->second;
  require(tensor.shape.size() == 1 && tensor.type == StoredType::f32, "{} is not a vector of F32",
          tensor.origin);
  std::vector<float> values(tensor.shape[0]);
  tensor.read(0, std::ssize(values), values.data());
  return values;
}

// The last layer stands for those that do not slide.
RotaryTensors gguf_rotary_tensors(const ModelSpec& spec) {
  const AttentionSpec& attention = attentions_of(spec).back();
  const RotarySpec& rotary = attention.rotary;
  if (const auto* by_pair = std::get_if<LongScaling>(&rotary.scaling)) {
    return {{kLongFactors, {by_pair->long_factors.begin(), by_pair->long_factors.end()}},
            {kShortFactors, {by_pair->short_factors.begin(), by_pair->short_factors.end()}}};
  }
  const bool some_stand_still = rotary.turning_share > 0 && rotary.turning_share < 1;
  if (!some_stand_still && !std::holds_alternative<Llama3Scaling>(rotary.scaling)) return {};
  constexpr double kStandstill = 1e30;
  const std::vector<double> usual = rotary_frequencies({rotary.theta}, attention.head_dim);
  std::vector<float> divisors;
  for (const double frequency : rotary_frequencies(rotary, attention.head_dim))
    divisors.push_back(static_cast<float>(frequency > 0 ? usual[divisors.size()] / frequency : kStandstill));
  return {{kFrequencyDivisors, divisors}};
}

ModelConfig GgufArchitecture::read_config(const Json& metadata, const TensorFiles::Tensors& tensors,
                                          const std::string& origin) const {
  const auto embedding = tensors.find("token_embd.weight");
  require(embedding != tensors.end(), "{} has no tensor token_embd.weight", origin);
  const Json keys = keys_of(*traits_, metadata);
  KeyReading file{.keys = ConfigReader(keys, fmt::format("{}, among the keys of {}", origin, traits_->name)),
                  .tensors = tensors,
                  .family = traits_->families.front(),
                  .fields = {{"vocab_size", embedding->second.shape.front()}}};
  read_usual_fields(*traits_, keys, file);
  if (traits_->read != nullptr) traits_->read(file);

  const std::string origin_of_keys = fmt::format("{}: key {}.", origin, traits_->name);
  for (const auto& [key, value] : keys.items()) {
    require(file.keys.was_read(key) || std::ranges::count(kRedundantKeys, key) > 0, "{}{} {}is not supported",
            origin_of_keys, key, value.is_array() ? "differs from layer to layer, which " : "");
  }
  ConfigReader fields(file.fields, origin + ", read as a config.json");
  ModelConfig config = read_model_fields(find_family(file.family, origin), fields);
  require_rotary_tensors(file, config.spec, origin);
  require_head_sizes(keys, config.spec, origin_of_keys);
  return config;
}

Json GgufArchitecture::metadata_of(const ModelConfig& config) const {
  const ModelSpec& spec = config.spec;
  const AttentionSpec& attention = attentions_of(spec).front();
  KeyWriting model{.spec = spec,
                   .fields = model_fields(config),
                   .keys = {{"block_count", spec.layers.size()},
                            {"context_length", spec.context},
                            {"embedding_length", spec.hidden},
                            {"vocab_size", spec.vocabulary},
                            {"attention.head_count", attention.heads},
                            {"attention.key_length", attention.head_dim},
                            {"attention.value_length", attention.head_dim}}};
  Json& fields = model.fields;
  if (fields.contains("num_experts")) model.keys["expert_count"] = fields["num_experts"];
  if (!traits_->has_window) fields.erase("sliding_window");
  const Json kind = fields["rope_scaling"].is_object() ? fields["rope_scaling"]["rope_type"] : Json();
  if (kind != "linear" && kind != "yarn") fields.erase("rope_scaling");

  if (traits_->write != nullptr) traits_->write(model);
  for_each_key_field(*traits_, [&](const std::string& key, const Json::json_pointer& place) {
    if (fields.contains(place) && !fields[place].is_null()) model.keys.emplace(key, Json(fields[place]));
  });
  Json metadata = {{"general.architecture", traits_->name}};
  for (const auto& [key, value] : model.keys.items())
    metadata[fmt::format("{}.{}", traits_->name, key)] = value;
  return metadata;
}

}  // namespace tonic
