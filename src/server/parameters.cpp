#include "server/parameters.h"

#include <algorithm>
#include <array>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace tonic {
namespace {

// Parameters that say nothing about what is generated.
constexpr auto kWithoutEffect =
    std::to_array<std::string_view>({"metadata", "parallel_tool_calls", "prompt_cache_key",
                                     "safety_identifier", "service_tier", "store", "user"});

// Parameters of OpenAI's and vLLM's that we lack, each with the values at which it does nothing.
constexpr std::string_view kNeutralValues = R"({
  "best_of": [1],
  "echo": [false],
  "frequency_penalty": [0],
  "function_call": ["none", "auto"],
  "functions": [[]],
  "include_stop_str_in_output": [false],
  "logit_bias": [{}],
  "min_p": [0],
  "min_tokens": [0],
  "modalities": [["text"]],
  "presence_penalty": [0],
  "repetition_penalty": [1],
  "response_format": [{"type": "text"}],
  "skip_special_tokens": [true],
  "stop_token_ids": [[]],
  "suffix": [""],
  "tool_choice": ["none", "auto"],
  "tools": [[]],
  "use_beam_search": [false]
})";

}  // namespace

Parameters::Parameters(const Json& object) : object_(object) {
  require(object.is_object(), "the request's body must be a JSON object");
}

const Json* Parameters::find(std::string_view name) {
  read_.push_back(name);
  const auto found = object_.find(std::string(name));
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

bool Parameters::flag(std::string_view name) {
  const Json* value = find(name);
  if (value == nullptr) return false;
  if (!value->is_boolean()) refuse_parameter(name, "must be true or false");
  return value->get<bool>();
}

std::optional<int64_t> Parameters::integer(std::string_view name, int64_t lowest, int64_t highest) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!is_integer_within(*value, lowest, highest)) {
    refuse_parameter(name, fmt::format("must be an integer from {} to {}", lowest, highest));
  }
  return value->get<int64_t>();
}

std::optional<double> Parameters::number(std::string_view name, double lowest, double highest) {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < lowest || value->get<double>() > highest) {
    refuse_parameter(name, fmt::format("must be a number from {} to {}", lowest, highest));
  }
  return value->get<double>();
}

void Parameters::refuse_the_rest() const {
  static const Json neutral_values = parse_json(kNeutralValues, "the table of neutral values");
  for (const auto& [name, value] : object_.get_ref<const Json::object_t&>()) {
    if (value.is_null() || std::ranges::count(read_, name) > 0 ||
        std::ranges::count(kWithoutEffect, name) > 0) {
      continue;
    }
    const auto neutral = neutral_values.find(name);
    if (neutral == neutral_values.end()) refuse_parameter(name, "is not supported by this endpoint");
    if (std::find(neutral->begin(), neutral->end(), value) == neutral->end()) {
      refuse_parameter(name, fmt::format("is not supported, except as {}", neutral->front().dump()));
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

void refuse_parameter(std::string_view name, std::string_view problem) {
  throw ApiError(400, fmt::format("'{}' {}", name, problem), std::string(name));
}

}  // namespace tonic
