#include "train/run/definition.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/error.h"

namespace tonic {
namespace {

constexpr size_t kMostDifferences = 4;  // In one message.

bool is_neutral(const std::string& key, const Json& value) {
  const Json settings = defining_settings({});
  return value == settings.value(key, Json(value.type()));  // A type's own value is its zero.
}

// It follows "whose". A hash would tell the user nothing.
std::string describe_difference(const std::string& key, const Json& earlier, const Json& now) {
  if (key == "data_fingerprint") return "data or tokenizer differs";
  if (key == "initial_weights") return "initial weights (--model) differ";
  return fmt::format("{} is {} and not {}", key, earlier.dump(), now.dump());
}

bool has_count(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_number_integer() && object[key] > 0;
}

}  // namespace

Json read_versioned(const Path& file) {
  Json json = read_json(file);
  require(json.contains("version") && json["version"] == kRunVersion,
          "{} is not in version {} of its format, which is the one that this release reads", file.string(),
          kRunVersion);
  return json;
}

RunDefinition::RunDefinition(const Path& file) : run_(read_versioned(file)) {
  require(run_.contains("definition") && has_count(fields(), "steps"), "{} has no definition", file.string());
  for (const Json& extension : run_.value("extensions", Json())) {
    require(has_count(extension, "after_step") && has_count(extension, "earlier_steps"),
            "{} has an extension that is not valid", file.string());
  }
}

std::string RunDefinition::differences(const Json& asked) const {
  if (fields().empty()) return "";
  std::vector<std::string> found;
  for (const auto& [key, value] : asked.items()) {
    const Json earlier = fields().value(key, Json());
    const bool is_same = fields().contains(key) ? earlier == value : is_neutral(key, value);
    if (!is_same && found.size() < kMostDifferences)
      found.push_back(describe_difference(key, earlier, value));
  }
  return fmt::format("{}", fmt::join(found, ", whose "));
}

void RunDefinition::inherit(Settings& settings) const {
  for (const Setting& setting : all_settings()) {
    const auto* count = std::get_if<Setting::Number<int64_t>>(&setting.value);
    const std::string name(setting.name);
    if (count != nullptr && settings.*count->field == Settings::kAutomatic && fields().contains(name))
      setting.assign(settings, fields()[name].dump(), "run.json's " + name);
  }
}

void RunDefinition::extend(Settings& settings, int64_t step) {
  if (!fields().empty() && settings.steps > steps()) {
    if (step > 0) run_["extensions"].push_back({{"after_step", step}, {"earlier_steps", steps()}});
    run_["definition"]["steps"] = settings.steps;
  }
  settings.extensions = extensions();
  if (std::ranges::count(settings.extensions, settings.steps, &Extension::earlier_steps) > 0)
    settings.steps = steps();
}

std::vector<Extension> RunDefinition::extensions() const {
  std::vector<Extension> found;
  for (const Json& extension : run_.value("extensions", Json()))
    found.push_back({extension["after_step"], extension["earlier_steps"]});
  return found;
}

int64_t RunDefinition::earlier_finish() const {
  int64_t step = 0;
  for (const Extension& extension : extensions()) {
    if (extension.after_step == extension.earlier_steps) step = extension.after_step;
  }
  return step;
}

void RunDefinition::begin(const Json& asked, const Json& facts) {
  if (fields().empty()) run_["definition"] = asked;
  for (const auto& [key, fact] : facts.items()) run_.emplace(key, Json(fact));
}

std::string RunDefinition::text() const { return run_.dump(2) + '\n'; }

std::string RunDefinition::text_without_facts() const {
  Json essence;
  for (const char* key : {"version", "definition", "extensions"}) {
    if (run_.contains(key)) essence[key] = run_.at(key);
  }
  return essence.dump(2) + '\n';
}

}  // namespace tonic
