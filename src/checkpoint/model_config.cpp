#include "checkpoint/model_config.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

constexpr std::string_view kFp8Config = R"({
  "quant_method": "compressed-tensors",
  "format": "float-quantized",
  "quantization_status": "compressed",
  "ignore": ["lm_head"],
  "config_groups": {"group_0": {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": true, "dynamic": false},
    "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": true, "dynamic": true}
  }}
})";

void require_fp8_scheme(const ConfigReader& scheme, std::string_view strategy) {
  scheme.support_only("num_bits", "8");
  scheme.support_only("type", R"("float")");
  scheme.support_only("strategy", strategy);
  scheme.support_only("symmetric", "true");
}

void require_supported_quantization(const ConfigReader& quantization) {
  quantization.support_only("quant_method", R"("compressed-tensors")");
  quantization.support_only("format", R"("float-quantized")");
  quantization.support_only("kv_cache_scheme", "null");
  quantization.support_only("sparsity_config", "{}");
  quantization.support_only("transform_config", "{}");
  const ConfigReader groups = quantization.section("config_groups");
  for (const std::string& name : groups.keys()) {
    const ConfigReader group = groups.section(name);
    require_fp8_scheme(group.section("weights"), R"("channel")");
    require_fp8_scheme(group.section("input_activations"), R"("token")");
    group.support_only("output_activations", "null");
  }
}

void read_token_ids(const ConfigReader& fields, ModelConfig& config) {
  const std::vector<int32_t> bos = fields.token_ids("bos_token_id", config.spec.vocabulary);
  if (!bos.empty()) config.bos_id = bos.front();
  if (fields.has("eos_token_id")) config.eos_ids = fields.token_ids("eos_token_id", config.spec.vocabulary);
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

ModelSpec read_valid_spec(const Family& family, const ConfigReader& fields) {
  ModelSpec spec = family.read_spec(fields);
  try {
    validate(spec);
  } catch (const Error& error) {
    fail("{}: {}", fields.origin(), error.what());
  }
  return spec;
}

ModelConfig read_model_config(const Path& folder) {
  const Path path = folder / "config.json";
  const Json json = read_json(path);
  const ConfigReader fields(json, path.string());
  ModelConfig config{.family = &find_family(fields.text("model_type"), path.string() + ": model_type")};
  config.spec = read_valid_spec(*config.family, fields);
  config.attention_dropout = fields.number("attention_dropout", 0);
  require_supported_quantization(fields.section("quantization_config"));
  read_token_ids(fields, config);

  if (const Path generation = folder / "generation_config.json"; exists(generation)) {
    config.generation_config = read_text(generation);
    const Json settings = parse_json(config.generation_config, generation.string());
    read_token_ids(ConfigReader(settings, generation.string()), config);
  }
  return config;
}

void write_model_config(const Path& folder, const ModelConfig& config, WeightFormat format) {
  Json fields = {{"architectures", Json::array({config.family->architecture()})},
                 {"model_type", config.family->name()}};
  fields.update(config.family->write_spec(config.spec));
  fields.update(token_id_fields(config));

  // transformers would not train a padding token's embedding, and some families name one by default.
  fields["pad_token_id"] = nullptr;
  fields["attention_dropout"] = config.attention_dropout;
  fields["torch_dtype"] = format == WeightFormat::f32 ? "float32" : "bfloat16";
  if (format == WeightFormat::fp8) fields["quantization_config"] = parse_json(kFp8Config, "the FP8 scheme");
  write_json(folder / "config.json", fields);

  const Path generation = folder / "generation_config.json";
  if (config.generation_config.empty()) {
    write_json(generation, token_id_fields(config));
  } else {
    write_file(generation, config.generation_config);
  }
}

}  // namespace tonic
