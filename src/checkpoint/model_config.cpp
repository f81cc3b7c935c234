#include "checkpoint/model_config.h"

#include <nlohmann/json.hpp>

#include "checkpoint/families/drafters.h"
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

// YaRN's purpose is a longer context, for which model cards do not ask to raise max_position_embeddings too.
void extend_context(ModelSpec& spec) {
  for (const AttentionSpec& attention : attentions_of(spec)) {
    const auto* yarn = std::get_if<YarnScaling>(&attention.rotary.scaling);
    if (yarn == nullptr) continue;
    const double stretched = std::min<double>(yarn->factor * yarn->original_context, ModelSpec::kMaxExtent);
    spec.context = std::max(spec.context, static_cast<int64_t>(stretched));
  }
}

// Looking a key up takes linear time, so only Tonic's few fields are searched.
void append_missing(Json& fields, const Json& others) {
  const Json own = fields;
  for (const auto& [key, value] : others.items()) {
    if (!own.contains(key)) fields.get_ref<Json::object_t&>().emplace_back(key, value);
  }
}

// The head may be tied at either level, and the tensors have the last word.
ModelConfig read_multimodal_config(const Family& named, const Json& json, ConfigReader& fields,
                                   const Path& folder) {
  ConfigReader text = fields.section("text_config");
  const Family& family = find_multimodal_family(named.name(), text.text("model_type", named.name()),
                                                fields.origin() + ": text_config.model_type");
  text.notes().clear();
  ModelConfig config = read_model_fields(family, text);
  config.spec.tied_head |= fields.flag("tie_word_embeddings", family.name() == "mistral3");
  read_token_ids(text, config);
  config.other_fields =
      std::make_shared<const Json>(Json{{"text_config", unread_fields(json.at("text_config"), text)}});
  for (const char* name : kProcessorFiles) {
    if (exists(folder / name)) config.processor_files[name] = read_text(folder / name);
  }
  return config;
}

}  // namespace

ModelConfig read_model_fields(const Family& family, ConfigReader& fields) {
  ModelConfig config{.family = &family, .spec = family.read_spec(fields)};
  if (!config.spec.drafter) fields.support_only("is_causal", "true");
  for (const char* key : {"sliding_window", "attention_chunk_size", "clip_qkv"}) {
    if (!fields.was_read(key)) fields.support_only(key, "null");
  }
  try {
    validate(config.spec);
  } catch (const Error& error) {
    fail("{}: {}", fields.origin(), error.what());
  }
  extend_context(config.spec);
  for (const char* key : kNoiseFields) {
    if (fields.has(key) && fields.number(key) != 0) config.noise_fields.emplace_back(key);
  }
  config.fields = std::make_shared<const Json>(fields.notes());
  return config;
}

Json model_fields(const ModelConfig& config) {
  Json fields = {{"model_type", config.family->text_model().saved_as().name()}};
  fields.update(*config.fields);
  fields["vocab_size"] = config.spec.vocabulary;
  if (config.spec.layer_input_width > 0) fields["vocab_size_per_layer_input"] = config.spec.vocabulary;
  fields["tie_word_embeddings"] = config.spec.tied_head;
  return fields;
}

StoredPart table_part(const ModelConfig& config, Role role) {
  const Parameter table{.role = role,
                        .layer = kNoLayer,
                        .kind = ParameterKind::table,
                        .rows = config.spec.vocabulary,
                        .cols = config.spec.hidden,
                        .segments = {config.spec.vocabulary}};
  return config.family->parts(table, config.spec).front();
}

ModelConfig read_model_config(const Path& folder) {
  const Path path = folder / "config.json";
  const Json json = read_json(path);
  ConfigReader fields(json, path.string());
  const Family* const drafter = find_drafter_family(fields);
  const Family& family =
      drafter != nullptr ? *drafter : find_family(fields.text("model_type"), path.string() + ": model_type");
  fields.notes().clear();
  ModelConfig config = family.is_multimodal() ? read_multimodal_config(family, json, fields, folder)
                                              : read_model_fields(family, fields);
  config.schemes = QuantizationSchemes(fields.section("quantization_config"));
  read_token_ids(fields, config);
  if (&family.saved_as() == &family) {
    Json others = unread_fields(json, fields);
    if (config.other_fields) append_missing(others, *config.other_fields);
    config.other_fields = std::make_shared<const Json>(std::move(others));
  }
  read_generation_config(folder, config);
  return config;
}

std::vector<std::string> carried_modules(const ModelConfig& config) {
  std::vector<std::string> modules;
  for (const auto& [name, tensor] : config.carried.tensors()) {
    if (tensor.shape.size() == 2 && name.ends_with(".weight"))
      modules.push_back(name.substr(0, name.rfind('.')));
  }
  return modules;
}

std::string text_only_note(const ModelConfig& config) {
  if (!config.family->is_multimodal()) return {};
  return fmt::format(
      "This {} model is multimodal. Tonic uses its text model alone, and an export keeps the other {} "
      "tensors.",
      config.family->name(), config.carried.tensors().size());
}

void keep_text_model(ModelConfig& config) {
  config.family = &config.family->text_model();
  config.other_fields = std::make_shared<const Json>(config.other_fields->at("text_config"));
  config.processor_files.clear();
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
  if (config.family->is_multimodal()) {
    Json text = model_fields(config);
    text.update(token_id_fields(config));
    append_missing(text, config.other_fields->at("text_config"));
    fields = {{"architectures", fields["architectures"]},
              {"model_type", config.family->name()},
              {"text_config", text},
              {"tie_word_embeddings", config.spec.tied_head}};
  }
  fields.update(token_id_fields(config));
  fields["torch_dtype"] = format.dtype == DType::f32 ? "float32" : "bfloat16";
  if (!format.projections.is_plain())
    fields["quantization_config"] = quantization_fields(format.projections, unquantized_modules);
  if (config.other_fields) append_missing(fields, *config.other_fields);
  write_json(folder / "config.json", fields);
  for (const auto& [name, text] : config.processor_files) write_file(folder / name, text);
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
