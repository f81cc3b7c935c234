#include "checkpoint/model_config.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

constexpr const char* kNoiseFields[] = {"attention_dropout", "attn_pdrop",  "dropout",
                                        "embd_pdrop",        "resid_pdrop", "router_jitter_noise"};

// These describe the files, the code or the program that a model came from, so they would be false of a copy.
constexpr std::string_view kSourceFields[] = {
    "architectures", "auto_map",     "compression_config", "custom_pipelines",     "dtype",
    "eos_token_id",  "name_or_path", "torch_dtype",        "transformers_version", "transformers_weights"};

// A name that starts with an underscore is transformers' own, and may hold a local path.
Json unread_fields(const Json& json, const ConfigReader& fields) {
  Json::object_t unread;
  for (const auto& [key, value] : json.items()) {
    if (!fields.was_read(key) && !key.starts_with('_') && std::ranges::count(kSourceFields, key) == 0)
      unread.emplace_back(key, value);
  }
  return unread;
}

// transformers' defaults often lie outside a small model's vocabulary, and such ids mean nothing.
std::vector<int32_t> read_ids(ConfigReader& fields, std::string_view key, int64_t vocabulary) {
  std::vector<int32_t> ids;
  for (const int64_t id : fields.integers(key)) {
    if (id >= 0 && id < vocabulary) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

void read_token_ids(ConfigReader& fields, ModelConfig& config) {
  const std::vector<int32_t> bos = read_ids(fields, "bos_token_id", config.spec.vocabulary);
  if (!bos.empty()) config.bos_id = bos.front();
  if (fields.has("eos_token_id")) config.eos_ids = read_ids(fields, "eos_token_id", config.spec.vocabulary);
}

// Null is spelled out, because a missing id takes the family's default.
Json token_id_fields(const ModelConfig& config) {
  Json fields = {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  if (config.bos_id) fields["bos_token_id"] = *config.bos_id;
  if (config.eos_ids.size() == 1) fields["eos_token_id"] = config.eos_ids.front();
  if (config.eos_ids.size() > 1) fields["eos_token_id"] = config.eos_ids;
  return fields;
}

}  // namespace

ModelConfig read_model_fields(const Family& family, ConfigReader& fields) {
  ModelConfig config{.family = &family, .spec = family.read_spec(fields)};
  fields.support_only("is_causal", "true");
  for (const char* key : {"sliding_window", "attention_chunk_size", "clip_qkv"}) {
    if (!fields.was_read(key)) fields.support_only(key, "null");
  }
  try {
    validate(config.spec);
  } catch (const Error& error) {
    fail("{}: {}", fields.origin(), error.what());
  }
  for (const char* key : kNoiseFields) {
    if (fields.has(key) && fields.number(key) != 0) config.noise_fields.emplace_back(key);
  }
  config.fields = std::make_shared<const Json>(fields.notes());
  return config;
}

Json model_fields(const ModelConfig& config) {
  Json fields = {{"model_type", config.family->saved_as().name()}};
  fields.update(*config.fields);
  fields["vocab_size"] = config.spec.vocabulary;
  fields["tie_word_embeddings"] = config.spec.tied_head;
  return fields;
}

StoredPart table_part(const ModelConfig& config, Role role) {
  const Parameter table{.role = role,
                        .layer = kNoLayer,
                        .kind = ParameterKind::table,
                        .rows = config.spec.vocabulary,
                        .cols = config.spec.hidden};
  return config.family->parts(table, config.spec).front();
}

ModelConfig read_model_config(const Path& folder) {
  const Path path = folder / "config.json";
  const Json json = read_json(path);
  ConfigReader fields(json, path.string());
  const Family& family = find_family(fields.text("model_type"), path.string() + ": model_type");
  fields.notes().clear();
  ModelConfig config = read_model_fields(family, fields);
  config.schemes = QuantizationSchemes(fields.section("quantization_config"));
  read_token_ids(fields, config);
  if (&family.saved_as() == &family)
    config.other_fields = std::make_shared<const Json>(unread_fields(json, fields));
  read_generation_config(folder, config);
  return config;
}

void read_generation_config(const Path& folder, ModelConfig& config) {
  if (const Path generation = folder / "generation_config.json"; exists(generation)) {
    config.generation_config = read_text(generation);
    const Json settings = parse_json(config.generation_config, generation.string());
    ConfigReader generation_fields(settings, generation.string());
    read_token_ids(generation_fields, config);
  }
}

void write_model_config(const Path& folder, const ModelConfig& config, WeightFormat format,
                        std::span<const std::string> unquantized_modules) {
  Json fields = {{"architectures", Json::array({config.family->saved_as().architecture()})}};
  fields.update(model_fields(config));
  fields.update(token_id_fields(config));
  fields["torch_dtype"] = format.dtype == DType::f32 ? "float32" : "bfloat16";
  if (!format.projections.is_plain())
    fields["quantization_config"] = quantization_fields(format.projections, unquantized_modules);
  if (config.other_fields) {
    const Json own = fields;  // Looking a key up takes linear time, so only Tonic's few fields are searched.
    for (const auto& [key, value] : config.other_fields->items()) {
      if (!own.contains(key)) fields.get_ref<Json::object_t&>().emplace_back(key, value);
    }
  }
  write_json(folder / "config.json", fields);
  write_generation_config(folder, config);
}

// transformers takes a reply's end from this file alone, if there is one.
void write_generation_config(const Path& folder, const ModelConfig& config) {
  const Path generation = folder / "generation_config.json";
  const Json ids = token_id_fields(config);
  if (config.generation_config.empty()) return write_json(generation, ids);
  Json settings = parse_json(config.generation_config, generation.string());
  if (config.eos_ids.empty() || settings["eos_token_id"] == ids["eos_token_id"])
    return write_file(generation, config.generation_config);
  settings["eos_token_id"] = ids["eos_token_id"];
  write_json(generation, settings);
}

void add_eos_id(ModelConfig& config, int32_t id) {
  if (id < config.spec.vocabulary && std::ranges::count(config.eos_ids, id) == 0)
    config.eos_ids.push_back(id);
}

}  // namespace tonic
