#include "checkpoint/presets.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

struct Preset {
  std::string_view name;
  std::string_view family;
  int64_t hidden, layers, heads, kv_heads, intermediate, vocabulary, context;
  bool tied;
};

constexpr Preset kPresets[] = {
    {"tiny", "llama", 256, 4, 8, 4, 512, 1000, 512, true},
    {"small", "olmo2", 768, 12, 12, 12, 2048, 50304, 2048, true},
    {"medium", "olmo2", 1536, 24, 12, 12, 8192, 50304, 4096, false},
    {"large", "olmo2", 4096, 32, 32, 32, 11008, 50304, 8192, false},
    {"xlarge", "olmo2", 5120, 40, 40, 40, 13824, 50304, 8192, false},
    {"llama-1b", "llama", 2048, 16, 32, 8, 8192, 128256, 8192, true},
    {"llama-8b", "llama", 4096, 32, 32, 8, 14336, 128256, 8192, false},
};

const Preset& find_preset(std::string_view name) {
  require(is_preset(name), "there is no preset \"{}\": choose from {}", name, preset_names());
  return *std::ranges::find(kPresets, name, &Preset::name);
}

Json fields_of(const Preset& preset) {
  return {{"vocab_size", preset.vocabulary},           {"hidden_size", preset.hidden},
          {"intermediate_size", preset.intermediate},  {"num_hidden_layers", preset.layers},
          {"num_attention_heads", preset.heads},       {"num_key_value_heads", preset.kv_heads},
          {"max_position_embeddings", preset.context}, {"tie_word_embeddings", preset.tied}};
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
  const Preset& preset = find_preset(name);
  Json fields = fields_of(preset);
  if (overrides != nullptr) {
    const Json known = family.write_spec(family.read_spec(ConfigReader(fields, origin)));

    // A preset that shares no keys and values stays so with any number of heads.
    if (preset.kv_heads == preset.heads) fields.erase("num_key_value_heads");
    for (const auto& [key, value] : overrides->items()) {
      require(known.contains(key), "{}: {} has no field \"{}\": choose from {}", origin, family.name(), key,
              fmt::join(ConfigReader(known, origin).keys(), ", "));
      fields[key] = value;
    }
  }
  return {.family = &family, .spec = read_valid_spec(family, ConfigReader(fields, origin))};
}

}  // namespace tonic
