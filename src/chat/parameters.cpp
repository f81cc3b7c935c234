#include "chat/parameters.h"

#include <algorithm>
#include <array>
#include <utility>

#include <nlohmann/json.hpp>

namespace tonic {
namespace {

// Parameters that say nothing about what is generated, or are hints that only OpenAI's models take.
constexpr auto kWithoutEffect = std::to_array<std::string_view>(
    {"metadata", "prediction", "prompt_cache_key", "prompt_cache_retention", "request_id",
     "safety_identifier", "service_tier", "store", "user", "verbosity"});

// Parameters of OpenAI's and vLLM's that an endpoint lacks, each with the values at which it does nothing.
constexpr std::string_view kNeutralValues = R"({
  "add_special_tokens": [false],
  "bad_words": [[]],
  "echo": [false],
  "function_call": ["none", "auto"],
  "functions": [[]],
  "include_reasoning": [true],
  "length_penalty": [1],
  "modalities": [["text"]],
  "priority": [0],
  "spaces_between_special_tokens": [true],
  "suffix": [""],
  "use_beam_search": [false]
})";

}  // namespace

Parameters::Parameters(const Json& object, std::string path) : object_(&object), path_(std::move(path)) {
  require(object.is_object() || !path_.empty(), "the request's body must be a JSON object");
  if (!object.is_object()) refuse_parameter(path_, "must be an object");
}

const Json* Parameters::find(std::string_view name) {
  read_.push_back(name);
  const auto found = object_->find(std::string(name));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Parameters::flag(std::string_view name, bool if_absent) {
  const Json* value = find(name);
  if (value == nullptr) return if_absent;
  if (!value->is_boolean()) refuse(name, "must be true or false");
  return value->get<bool>();
}

std::optional<int64_t> Parameters::integer(std::string_view name, int64_t lowest, int64_t highest) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!is_integer_within(*value, lowest, highest)) {
    refuse(name, fmt::format("must be an integer from {} to {}", lowest, highest));
  }
  return value->get<int64_t>();
}

std::optional<double> Parameters::number(std::string_view name, double lowest, double highest) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < lowest || value->get<double>() > highest) {
    refuse(name, fmt::format("must be a number from {} to {}", lowest, highest));
  }
  return value->get<double>();
}

std::optional<std::string> Parameters::text(std::string_view name) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) refuse(name, "must be a string");
  return value->get<std::string>();
}

std::optional<Parameters> Parameters::object(std::string_view name) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  return Parameters(*value, path_of(name));
}

std::span<const Json> Parameters::list(std::string_view name) {
  const Json* value = find(name);
  if (value == nullptr) return {};
  if (!value->is_array()) refuse(name, "must be a list");
  return value->get_ref<const Json::array_t&>();
}

std::string Parameters::required_text(std::string_view name) {
  if (find(name) == nullptr) refuse(name, "is required");
  return *text(name);
}

Parameters Parameters::required_object(std::string_view name) {
  if (find(name) == nullptr) refuse(name, "is required");
  return *object(name);
}

std::string Parameters::path_of(std::string_view name) const {
  return fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", name);
}

void Parameters::refuse(std::string_view name, std::string_view problem) const {
  refuse_parameter(path_of(name), problem);
}

void Parameters::refuse_the_rest() const {
  static const Json neutral_values = parse_json(kNeutralValues, "the table of neutral values");
  for (const auto& [name, value] : object_->get_ref<const Json::object_t&>()) {
    if (value.is_null() || std::ranges::count(read_, name) > 0 ||
        std::ranges::count(kWithoutEffect, name) > 0) {
      continue;
    }
    const auto neutral = neutral_values.find(name);
    if (neutral == neutral_values.end()) refuse(name, "is not supported by this endpoint");
    if (std::find(neutral->begin(), neutral->end(), value) == neutral->end()) {
      refuse(name, fmt::format("is not supported, except as {}", neutral->front().dump()));
    }
  }
}

bool is_integer_within(const Json& value, int64_t lowest, int64_t highest) {
  const auto within = [&](auto number) {
    return std::cmp_greater_equal(number, lowest) && std::cmp_less_equal(number, highest);
  };
  if (value.is_number_unsigned()) return within(value.get<uint64_t>());
  return value.is_number_integer() && within(value.get<int64_t>());
}

std::vector<int32_t> read_token_ids(std::span<const Json> values, std::string_view name, int64_t vocabulary) {
  std::vector<int32_t> ids;
  ids.reserve(values.size());
  for (const Json& id : values) {
    if (!is_integer_within(id, 0, vocabulary - 1)) {
      refuse_parameter(name,
                       fmt::format("holds {}, but the model's token ids are 0 to {}",
                                   id.is_number() ? id.dump() : "a value that is no number", vocabulary - 1));
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

void refuse_parameter(std::string_view name, std::string_view problem) {
  throw ParameterError(name, problem);
}

}  // namespace tonic
