#include "server/request/settings.h"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {
namespace {

constexpr size_t kMaxStopTokens = 64;
constexpr size_t kMaxSaltBytes = 256;

// The settings that a generation_config.json may have too.
Sampling read_distribution(Parameters& parameters, const Sampling& defaults) {
  const auto real = [&](std::string_view name, double lowest, double highest, float if_absent) {
    return static_cast<float>(parameters.number(name, lowest, highest).value_or(if_absent));
  };
  const int64_t top_k = parameters.integer("top_k", -1, kMaxCount).value_or(defaults.top_k);
  return {.temperature = real("temperature", 0, 100, defaults.temperature),
          .top_p = real("top_p", 0, 1, defaults.top_p),
          .top_k = static_cast<int32_t>(std::max<int64_t>(top_k, 0)),
          .min_p = real("min_p", 0, 1, defaults.min_p),
          .repetition_penalty = real("repetition_penalty", 0.01, 100, defaults.repetition_penalty)};
}

Sampling read_sampling(Parameters& parameters, const Sampling& defaults) {
  const Json* seed = parameters.find("seed");
  if (seed != nullptr && !seed->is_number_integer()) parameters.refuse("seed", "must be a 64-bit integer");
  Sampling sampling = read_distribution(parameters, defaults);
  sampling.seed = seed != nullptr ? seed->get<uint64_t>() : fresh_seed();
  sampling.presence_penalty = static_cast<float>(parameters.number("presence_penalty", -2, 2).value_or(0));
  sampling.frequency_penalty = static_cast<float>(parameters.number("frequency_penalty", -2, 2).value_or(0));
  return sampling;
}

std::string read_cache_salt(Parameters& parameters) {
  const std::optional<std::string> salt = parameters.text("cache_salt");
  if (salt && (salt->empty() || salt->size() > kMaxSaltBytes))
    parameters.refuse("cache_salt", fmt::format("must have 1 to {} bytes", kMaxSaltBytes));
  return salt.value_or("");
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
  settings.sampling = read_sampling(parameters, model.default_sampling);
  settings.logit_bias = read_logit_bias(parameters, limits.vocabulary);
  settings.stop_tokens = read_stop_tokens(parameters, model, limits.vocabulary);
  settings.min_tokens = parameters.integer("min_tokens", 0, kMaxCount).value_or(0);
  settings.adapter = model.adapter.slot;
  settings.cache_salt = fmt::format("{}:{}", model.adapter.serial, read_cache_salt(parameters));
  return settings;
}

Sampling default_sampling(std::string_view generation_config) try {
  if (generation_config.empty()) return kNeutralSampling;
  const Json config = parse_json(generation_config, "it");
  require(config.is_object(), "it must be an object");
  Parameters parameters(config);
  return read_distribution(parameters, kNeutralSampling);
} catch (const Error& error) {
  fail("generation_config.json: {}; --generation-config vllm leaves it aside", error.what());
}

}  // namespace tonic
