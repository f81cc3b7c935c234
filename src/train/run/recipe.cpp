#include "train/run/recipe.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <yaml-cpp/yaml.h>

#include "checkpoint/presets.h"
#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

struct Defaults {
  int64_t step_budget;
  int64_t batch_size;
  int64_t seq_len;
  double lr;
};

// `tiny` is for a minute or two on a laptop. The other budgets come to about twenty tokens a parameter.
constexpr std::pair<std::string_view, Defaults> kPresetDefaults[] = {
    {"tiny", {600, 4, 256, 2e-3}},
    {"small", {38'000, 64, 1024, 8e-4}},
    {"medium", {100'000, 128, 2048, 4e-4}},
    {"large", {130'000, 256, 4096, 3e-4}},
    {"xlarge", {250'000, 256, 4096, 2.5e-4}},
    {"llama-1b", {100'000, 128, 2048, 4e-4}},
    {"llama-8b", {150'000, 256, 4096, 3e-4}},
    {"qwen3-0.6b", {25'000, 128, 4096, 1e-3}},
    {"qwen3-8b", {150'000, 256, 4096, 3e-4}},
    {"qwen3-30b-a3b", {150'000, 256, 4096, 3e-4}},
    {"gpt-oss-20b", {150'000, 256, 4096, 3e-4}},
    {"qwen3.5-0.8b", {30'000, 128, 4096, 1e-3}},
    {"qwen3.5-9b", {170'000, 256, 4096, 3e-4}},
    {"qwen3.5-35b-a3b", {150'000, 256, 4096, 3e-4}},
    {"gemma3-1b", {75'000, 128, 2048, 4e-4}},
    {"gemma4-31b", {600'000, 256, 4096, 2e-4}},
};

const Defaults& defaults_of(std::string_view preset) {
  for (const auto& [name, defaults] : kPresetDefaults) {
    if (name == preset) return defaults;
  }
  fail("the preset {} has no training settings", preset);
}

constexpr Defaults kFineTuningDefaults = {10'000, Settings::kAutomatic, Settings::kAutomatic, 3e-5};

Recipe recipe_of(const ModelConfig& model, const Defaults& defaults) {
  return {.model = model,
          .settings = {.batch_size = defaults.batch_size,
                       .seq_len = std::min(defaults.seq_len, model.spec.context),
                       .lr = defaults.lr,
                       .step_budget = defaults.step_budget}};
}

Recipe pretraining_recipe(const ModelConfig& model, std::string_view preset) {
  Recipe recipe = recipe_of(model, defaults_of(preset));
  recipe.settings.optimizer = "muon";
  return recipe;
}

// A key of a YAML mapping, with its value.
struct Entry {
  std::string origin;  // "file.yaml:3: key"
  YAML::Node value;

  std::string text() const {
    require(value.IsScalar(), "{} must have one plain value", origin);
    return value.Scalar();
  }

  // One value, a list of them, or a mapping whose lines become KEY=VALUE.
  std::vector<std::string> words() const {
    if (value.IsScalar()) return {text()};
    std::vector<std::string> items;
    for (const auto& item : value) {
      items.push_back(value.IsMap() ? item.first.Scalar() + '=' + Entry{origin, item.second}.text()
                                    : Entry{origin, item}.text());
    }
    return items;
  }

  // A list stands for its values with commas between, as a flag would give them.
  std::string list_text() const {
    return value.IsSequence() ? fmt::to_string(fmt::join(words(), ",")) : text();
  }
};

using Entries = std::map<std::string, Entry>;

Entries entries_of(const Entry& mapping, const std::string& file) {
  require(mapping.value.IsMap() || mapping.value.IsNull(), "{} must hold `key: value` lines", mapping.origin);
  Entries entries;
  for (const auto& pair : mapping.value) {
    const std::string& key = pair.first.Scalar();
    const std::string origin = fmt::format("{}:{}: {}", file, pair.first.Mark().line + 1, key);
    require(entries.emplace(key, Entry{origin, pair.second}).second, "{} is given twice", origin);
  }
  return entries;
}

void refuse_unknown_keys(const Entries& entries, const std::vector<std::string_view>& known) {
  for (const auto& [key, entry] : entries) {
    require(std::ranges::count(known, key) > 0, "{} is not a known key: choose from {}", entry.origin,
            fmt::join(known, ", "));
  }
}

YAML::Node parse_yaml(const std::string& file) {
  constexpr int64_t kMaxBytes = 1 << 16;
  require(std::ssize(MappedFile(file).bytes()) <= kMaxBytes, "{} is over {}, too large for a configuration",
          file, format_bytes(kMaxBytes));
  std::string text = read_text(file);
  if (text.find('\n') == std::string::npos)
    std::ranges::replace(text, '\r', '\n');  // YAML allows it; yaml-cpp does not.
  try {
    std::vector<YAML::Node> documents = YAML::LoadAll(text);
    while (!documents.empty() && documents.back().IsNull()) documents.pop_back();
    require(!documents.empty(), "{} is empty", file);
    require(documents.size() == 1, "{} holds {} YAML documents, but must hold one", file, documents.size());
    return documents.front();
  } catch (const YAML::Exception& error) {
    fail("{}:{}: not valid YAML: {}", file, error.mark.line + 1, error.msg);
  }
}

Json scalar_value(const Entry& entry) {
  if (entry.value.IsNull()) return nullptr;
  const std::string text = entry.text();
  if (bool flag = false; YAML::convert<bool>::decode(entry.value, flag)) return flag;
  return Json::accept(text) ? parse_json(text, entry.origin) : Json(text);
}

// A config.json value: a scalar, or a list or a mapping of scalars.
Json typed_value(const Entry& entry, const std::string& file) {
  if (!entry.value.IsSequence() && !entry.value.IsMap()) return scalar_value(entry);
  require(entry.value.size() <= ModelSpec::kMaxLayers, "{} has too many values", entry.origin);
  Json values = entry.value.IsMap() ? Json::object() : Json::array();
  if (entry.value.IsMap()) {
    for (const auto& [key, member] : entries_of(entry, file)) values[key] = scalar_value(member);
  } else {
    for (const YAML::Node& item : entry.value) values.push_back(scalar_value({entry.origin, item}));
  }
  return values;
}

void assign_settings(const Entries& entries, Settings& settings) {
  std::vector<std::string_view> names;
  for (const Setting& setting : all_settings()) {
    names.push_back(setting.name);
    const auto entry = entries.find(std::string(setting.name));
    if (entry != entries.end()) setting.assign(settings, entry->second.list_text(), entry->second.origin);
  }
  refuse_unknown_keys(entries, names);
  if (entries.contains("epochs") && entries.contains("steps"))
    fail("{} rules out steps", entries.at("epochs").origin);
}

const Family& chosen_family(const std::string& preset, const std::string& arch) {
  return arch.empty() ? preset_family(preset) : find_family(arch, "--arch");
}

struct YamlFile {
  std::string path;
  Entries top;

  explicit YamlFile(const std::string& file) : path(file) {
    require(exists(Path(file)), "{} is neither a file nor a preset ({})", file, preset_names());
    top = entries_of({file, parse_yaml(file)}, file);
    refuse_unknown_keys(
        top, {"version", "preset", "arch", "model", "training", "data", "weights", "text_field", "columns",
              "exclude", "eval_data", "chat_template", "output_dir", "teacher", "reward", "reward_command"});
    if (top.contains("version")) {
      require(top.at("version").text() == "1", "{} must be 1 for this release", top.at("version").origin);
    }
  }

  Entries section(const char* key) const {
    return top.contains(key) ? entries_of(top.at(key), path) : Entries{};
  }
  std::string text(const char* key) const { return top.contains(key) ? top.at(key).text() : ""; }

  std::vector<std::string> words(const char* key) const {
    return top.contains(key) ? top.at(key).words() : std::vector<std::string>();
  }

  // `model` is either the name of one or the fields that change a preset.
  bool names_model() const { return top.contains("model") && top.at("model").value.IsScalar(); }
};

}  // namespace

Recipe read_recipe(const std::string& config, const std::string& arch) {
  if (is_preset(config)) {
    return pretraining_recipe(preset_config(config, chosen_family(config, arch)), config);
  }
  const YamlFile yaml(config);
  const Entries& top = yaml.top;
  require(top.contains("preset"),
          "{} needs a `preset:` line, with one of {}, or a `model:` line to fine-tune that", config,
          preset_names());
  const std::string preset = top.at("preset").text();
  require(is_preset(preset), "{} is \"{}\": choose from {}", top.at("preset").origin, preset, preset_names());
  const Family& family = arch.empty() && top.contains("arch")
                             ? find_family(top.at("arch").text(), top.at("arch").origin)
                             : chosen_family(preset, arch);

  Json overrides = Json::object();
  for (const auto& [key, entry] : yaml.section("model")) overrides[key] = typed_value(entry, config);
  Recipe recipe = pretraining_recipe(preset_config(preset, family, &overrides, config), preset);
  recipe.fixed_vocabulary = overrides.contains("vocab_size");
  assign_settings(yaml.section("training"), recipe.settings);
  return recipe;
}

Recipe fine_tuning_recipe(const ModelConfig& model, bool with_lora, const std::string& config,
                          const std::string& objective) {
  Recipe recipe = recipe_of(model, kFineTuningDefaults);
  recipe.settings.fewest_steps = 40;
  recipe.settings.held_out = Settings::kAutomatic;
  recipe.settings.objective = objective;
  if (objective != "sft") {
    recipe.settings.lr = 1e-6;
    recipe.settings.weight_decay = 0;
    recipe.settings.beta = objective == "dpo" ? 0.1 : objective == "distill" ? 1 : 0;
  }
  if (objective == "draft") {  // A drafter starts from scratch.
    recipe.settings.optimizer = "muon";
    recipe.settings.lr = 3e-3;
    recipe.settings.num_iterations = 4;
    recipe.settings.sample_tokens = 0;
    recipe.settings.fewest_steps = 200;
  }
  if (with_lora) {
    recipe.settings.lr *= 10;
    recipe.settings.weight_decay = 0;
  }
  if (config.empty()) return recipe;

  const YamlFile yaml(config);
  for (const char* key : {"preset", "arch", "model"}) {
    const bool shapes_model =
        yaml.top.contains(key) && !(yaml.names_model() && key == std::string_view("model"));
    if (shapes_model)
      fail("{} is for starting from scratch, and a model to fine-tune has its own shape",
           yaml.top.at(key).origin);
  }
  assign_settings(yaml.section("training"), recipe.settings);
  return recipe;
}

JobFile read_job_file(const std::string& config) {
  if (config.empty() || is_preset(config)) return {};
  const YamlFile yaml(config);
  const Entries training = yaml.section("training");
  JobFile job{.model = yaml.names_model() ? yaml.text("model") : "",
              .has_lora = training.contains("lora"),
              .objective = training.contains("objective") ? training.at("objective").text() : "sft",
              .teacher = yaml.text("teacher"),
              .rewards = yaml.words("reward"),
              .reward_commands = yaml.words("reward_command"),
              .data = {.sources = yaml.words("data"),
                       .fields = yaml.words("text_field"),
                       .columns = yaml.words("columns"),
                       .excluded = yaml.words("exclude"),
                       .eval_sources = yaml.words("eval_data")},
              .chat_template = yaml.text("chat_template"),
              .output_dir = yaml.text("output_dir")};
  for (const std::string& weight : yaml.words("weights")) {
    require(YAML::convert<double>::decode(YAML::Node(weight), job.data.weights.emplace_back()),
            "{} must be a list of numbers", yaml.top.at("weights").origin);
  }
  return job;
}

}  // namespace tonic
