#include "checkpoint/peft/adapter_options.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <nlohmann/json.hpp>

#include "checkpoint/config_reader.h"
#include "core/error.h"
#include "spec/model_spec.h"

namespace tonic {
namespace {

// Options that only say how the adapter was made, or which tensors its file holds.
constexpr std::string_view kHarmlessOptions[] = {
    "auto_mapping",   "bias",           "eva_config",     "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_dropout",   "megatron_core",  "peft_version",   "qalora_group_size",
    "target_modules", "task_type"};

// peft gains options with each release, and writes them all. One that is switched off changes nothing.
void refuse_other_options(const Json& options, const ConfigReader& fields) {
  for (const auto& [key, value] : options.items()) {
    if (fields.was_read(key) || std::ranges::count(kHarmlessOptions, key) > 0) continue;
    require(value.empty() || value == false, "{}: Tonic does not support the option {}", fields.origin(),
            key);
  }
}

// Each key is a regular expression for a module's last names, and read(section, key) gives its value.
template <class Read>
auto read_patterns(ConfigReader& fields, std::string_view option, const Read& read) {
  ConfigReader section = fields.section(option);
  std::vector<std::pair<Pattern, decltype(read(section, ""))>> patterns;
  for (const std::string& key : section.keys()) {
    const auto value = read(section, key);
    try {
      patterns.emplace_back(Pattern(fmt::format(R"(^(.*\.)?({})$)", key)), value);
    } catch (const Error& error) {
      fail("{}: {}: {} {}", fields.origin(), option, Json(key).dump(), error.what());
    }
  }
  return patterns;
}

template <class T>
T first_match(const std::vector<std::pair<Pattern, T>>& patterns, const std::string& module, T fallback) {
  for (const auto& [pattern, value] : patterns) {
    if (pattern.matches(module)) return value;
  }
  return fallback;
}

std::vector<int32_t> read_tokens(ConfigReader& fields, std::string_view key) {
  const std::vector<int64_t> ids = fields.integers(key);
  const std::set distinct(ids.begin(), ids.end());
  const auto is_id = [](int64_t id) { return id >= 0 && id < ModelSpec::kMaxExtent; };
  if (distinct.size() < ids.size() || !std::ranges::all_of(ids, is_id))
    fields.reject(key, "a list of different token ids");
  return {ids.begin(), ids.end()};
}

}  // namespace

AdapterOptions::AdapterOptions(const Path& folder)
    : json_(std::make_shared<const Json>(read_json(folder / kFile))) {
  ConfigReader fields(*json_, (folder / kFile).string());
  fields.support_only("peft_type", R"("LORA")");
  fields.support_only("init_lora_weights",
                      R"(true, false, "gaussian", "eva", "orthogonal")");  // Others alter W.
  base_name_ = fields.text("base_model_name_or_path");
  if (const std::string revision = fields.text("revision", ""); !revision.empty())
    base_name_ += "@" + revision;
  rank_ = fields.size("r", ModelSpec::kMaxExtent, 8);
  alpha_ = fields.number("lora_alpha", 8);
  is_stabilised_ = fields.flag("use_rslora", false);
  uses_dora_ = fields.flag("use_dora", false);
  keeps_tying_ = fields.flag("ensure_weight_tying", false);
  ranks_ = read_patterns(fields, "rank_pattern", [](ConfigReader& section, std::string_view key) {
    return section.size(key, ModelSpec::kMaxExtent);
  });
  alphas_ = read_patterns(fields, "alpha_pattern",
                          [](ConfigReader& section, std::string_view key) { return section.number(key); });
  saved_modules_ = fields.texts("modules_to_save");

  constexpr const char* kTokens = "trainable_token_indices";
  if (fields.has(kTokens) && json_->at(kTokens).is_object()) {
    ConfigReader tables = fields.section(kTokens);
    for (const std::string& table : tables.keys()) tokens_.emplace_back(table, read_tokens(tables, table));
  } else if (fields.has(kTokens)) {
    tokens_.emplace_back("", read_tokens(fields, kTokens));
  }
  refuse_other_options(*json_, fields);
}

int64_t AdapterOptions::rank_of(const std::string& module) const {
  return first_match(ranks_, module, rank_);
}

double AdapterOptions::scale_of(const std::string& module) const {
  const auto rank = static_cast<double>(rank_of(module));
  return first_match(alphas_, module, alpha_) / (is_stabilised_ ? std::sqrt(rank) : rank);
}

// As in peft, "norm" also stands for "input_layernorm".
bool AdapterOptions::saves_whole(const std::string& module) const {
  return std::ranges::any_of(saved_modules_, [&](const std::string& end) {
    return (module + '.').find(end + '.') != std::string::npos;
  });
}

std::vector<int32_t> AdapterOptions::tokens_of(const std::string& module, bool is_embedding) const {
  for (const auto& [table, ids] : tokens_) {
    if (table.empty() ? is_embedding : module.ends_with(table)) return ids;
  }
  return {};
}

}  // namespace tonic
