#include "server/settings.h"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace tonic {
namespace {

constexpr size_t kMaxStopTokens = 64;

Sampling read_sampling(Parameters& parameters) {
  const auto real = [&](std::string_view name, double lowest, double highest, double if_absent) {
    return static_cast<float>(parameters.number(name, lowest, highest).value_or(if_absent));
  };
  const Json* seed = parameters.find("seed");
  if (seed != nullptr && !seed->is_number_integer()) parameters.refuse("seed", "must be a 64-bit integer");
  const int64_t top_k = parameters.integer("top_k", -1, kMaxCount).value_or(0);
  return {.seed = seed != nullptr ? seed->get<uint64_t>() : fresh_seed(),
          .temperature = real("temperature", 0, 100, 1),
          .top_p = real("top_p", 0, 1, 1),
          .top_k = static_cast<int32_t>(std::max<int64_t>(top_k, 0)),
          .min_p = real("min_p", 0, 1, 0),
          .repetition_penalty = real("repetition_penalty", 0.01, 100, 1),
          .presence_penalty = real("presence_penalty", -2, 2, 0),
          .frequency_penalty = real("frequency_penalty", -2, 2, 0)};
}

std::vector<LogitBias> read_logit_bias(Parameters& parameters, int64_t vocabulary) {
  constexpr double kMaxBias = 100;
  const Json* entries = parameters.object("logit_bias") ? parameters.find("logit_bias") : nullptr;
  if (entries == nullptr) return {};
  if (entries->size() > kMaxLogitBiases) {
    parameters.refuse("logit_bias", fmt::format("takes up to {} tokens", kMaxLogitBiases));
  }
  std::vector<LogitBias> biases;
  for (const auto& [key, bias] : entries->get_ref<const Json::object_t&>()) {
    int32_t token = -1;
    std::from_chars(key.data(), key.data() + key.size(), token);
    if (token < 0 || token >= vocabulary || std::to_string(token) != key) {
      parameters.refuse("logit_bias",
                        fmt::format("must have token ids from 0 to {} as keys", vocabulary - 1));
    }
    if (!bias.is_number() || std::abs(bias.get<double>()) > kMaxBias) {
      parameters.refuse("logit_bias", fmt::format("must have numbers from -{0} to {0} as values", kMaxBias));
    }
    biases.push_back({token, bias.get<float>()});
  }
  return biases;
}

std::vector<int32_t> read_stop_tokens(Parameters& parameters, const ServedModel& model, int64_t vocabulary) {
  std::vector<int32_t> tokens =
      read_token_ids(parameters.list("stop_token_ids"), "stop_token_ids", vocabulary);
  if (tokens.size() > kMaxStopTokens) {
    parameters.refuse("stop_token_ids", fmt::format("takes up to {} tokens", kMaxStopTokens));
  }
  if (!parameters.flag("ignore_eos")) tokens.insert(tokens.end(), model.eos_ids.begin(), model.eos_ids.end());
  return tokens;
}

}  // namespace

Request read_settings(Parameters& parameters, const ServedModel& model, const Limits& limits) {
  Request settings;
  settings.sampling = read_sampling(parameters);
  settings.logit_bias = read_logit_bias(parameters, limits.vocabulary);
  settings.stop_tokens = read_stop_tokens(parameters, model, limits.vocabulary);
  settings.min_tokens = parameters.integer("min_tokens", 0, kMaxCount).value_or(0);
  return settings;
}

}  // namespace tonic
