#include "train/report/step_record.h"

#include <limits>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"

namespace tonic {
namespace {

constexpr std::pair<const char*, std::vector<TextSample> StepRecord::*> kSampleLists[] = {
    {"samples", &StepRecord::samples}, {"initial_samples", &StepRecord::initial_samples}};

constexpr std::pair<std::string_view, Measures StepRecord::*> kMeasurePrefixes[] = {
    {"", &StepRecord::measures},
    {"held_out_", &StepRecord::held_out_measures},
    {"initial_held_out_", &StepRecord::initial_measures}};

double number(const Json& value) {
  return value.is_null() ? std::numeric_limits<double>::quiet_NaN() : value.get<double>();
}

StepRecord record_of(const Json& json) {
  StepRecord record{.step = json.at("step"),
                    .loss = number(json.at("loss")),
                    .lr = json.at("lr"),
                    .grad_norm = number(json.at("grad_norm")),
                    .skipped = json.contains("skipped"),
                    .tokens = json.at("tokens"),
                    .source_tokens = json.at("source_tokens"),
                    .tokens_s = number(json.at("tokens_s")),
                    .data_wait_s = json.at("data_wait_s"),
                    .time = json.at("time")};
  if (json.contains("held_out_loss")) {
    record.held_out_loss = number(json.at("held_out_loss"));
    for (const Json& loss : json.at("source_losses")) record.source_losses.push_back(number(loss));
  }
  if (json.contains("initial_held_out_loss"))
    record.initial_held_out_loss = number(json.at("initial_held_out_loss"));
  for (const auto& [key, samples] : kSampleLists) {
    for (const Json& sample : json.value(key, Json::array())) {
      (record.*samples).push_back({sample.at("prompt"), sample.at("text")});
      if (sample.contains("reward")) (record.*samples).back().reward = number(sample.at("reward"));
    }
  }
  for (const auto& [prefix, measures] : kMeasurePrefixes) {
    for (const Measure& measure : kMeasures) {
      const auto found = json.find(fmt::format("{}{}", prefix, measure.key));
      if (found != json.end()) (record.*measures).emplace(measure.key, number(*found));
    }
  }
  return record;
}

}  // namespace

std::optional<double> StepRecord::held_out_reward() const {
  const auto found = held_out_measures.find("reward");
  return found != held_out_measures.end() ? std::optional(found->second) : std::nullopt;
}

std::string StepRecord::line() const {
  Json json = {{"step", step},
               {"loss", loss},
               {"lr", lr},
               {"grad_norm", grad_norm},
               {"tokens", tokens},
               {"source_tokens", source_tokens},
               {"tokens_s", tokens_s},
               {"data_wait_s", data_wait_s},
               {"time", time}};
  if (skipped) json["skipped"] = true;
  if (held_out_loss) {
    json["held_out_loss"] = *held_out_loss;
    json["source_losses"] = source_losses;
  }
  if (initial_held_out_loss) json["initial_held_out_loss"] = *initial_held_out_loss;
  for (const auto& [prefix, list] : kMeasurePrefixes) {
    for (const auto& [key, value] : this->*list) json[std::string(prefix) + key] = value;
  }
  for (const auto& [key, list] : kSampleLists) {
    for (const auto& [prompt, text, reward] : this->*list) {
      json[key].push_back({{"prompt", prompt}, {"text", text}});
      if (reward) json[key].back()["reward"] = *reward;
    }
  }
  return json.dump() + '\n';
}

std::optional<StepRecord> StepRecord::parse(std::string_view line) {
  try {
    return record_of(parse_json(line, "metrics"));
  } catch (const Error&) {
    return std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace tonic
