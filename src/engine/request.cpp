#include "engine/request.h"

#include <cmath>
#include <random>

#include "core/error.h"
#include "grammar/grammar.h"

namespace tonic {
namespace {

void require_within(std::string_view name, float value, float lowest, float highest) {
  require(value >= lowest && value <= highest, "{} must be from {} to {}, not {}", name, lowest, highest,
          value);
}

void check_logit_settings(const Request& request, const Limits& limits) {
  require_within("min_p", request.sampling.min_p, 0, 1);
  require_within("repetition_penalty", request.sampling.repetition_penalty, 0.01F, 100);
  require_within("presence_penalty", request.sampling.presence_penalty, -2, 2);
  require_within("frequency_penalty", request.sampling.frequency_penalty, -2, 2);
  require(request.min_tokens >= 0 && request.min_tokens <= request.max_tokens,
          "min_tokens must be from 0 to max_tokens, which is {}, not {}", request.max_tokens,
          request.min_tokens);
  require(request.logit_bias.size() <= kMaxLogitBiases, "logit_bias takes up to {} tokens, not {}",
          kMaxLogitBiases, request.logit_bias.size());
  for (const auto [token, bias] : request.logit_bias) {
    require(token >= 0 && token < limits.vocabulary,
            "logit_bias holds token {}, but the model's ids are 0 to {}", token, limits.vocabulary - 1);
    require_within("a logit_bias", bias, -100, 100);
  }
  require(!request.grammar || request.grammar->vocabulary->size() == limits.vocabulary,
          "the grammar is for another model's vocabulary");
}

}  // namespace

bool needs_logit_processor(const Request& request) {
  const Sampling& sampling = request.sampling;
  return request.grammar || !request.logit_bias.empty() ||
         (request.min_tokens > 0 && !request.stop_tokens.empty()) ||
         (sampling.min_p > 0 && sampling.temperature > 0) || sampling.repetition_penalty != 1 ||
         sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
}

void check(const Request& request, const Limits& limits) {
  require(request.adapter >= 0 && request.adapter <= limits.adapters, "there is no adapter {}",
          request.adapter);
  const int64_t length = std::ssize(request.prompt);
  require(length > 0, "the prompt is empty");
  require(length <= limits.context, "the prompt has {} tokens, but the maximum context length is {}", length,
          limits.context);
  require(length < limits.context || request.max_tokens == 0,
          "the prompt has {} tokens and the maximum context length is {}, which leaves no room for a reply",
          length, limits.context);
  for (const int32_t id : request.prompt) {
    require(id >= 0 && id < limits.vocabulary, "the prompt holds token {}, but the model's ids are 0 to {}",
            id, limits.vocabulary - 1);
  }

  const Sampling& sampling = request.sampling;
  require(request.max_tokens >= 0, "max_tokens cannot be negative");
  require(std::isfinite(sampling.temperature) && sampling.temperature >= 0,
          "temperature must be a number from 0 up, not {}", sampling.temperature);
  require_within("top_p", sampling.top_p, 0, 1);
  require(sampling.top_k >= 0, "top_k cannot be negative");
  require(request.alternatives >= 0 && request.alternatives <= SamplingControls::kMaxTopTokens,
          "a token can have 0 to {} alternatives, not {}", SamplingControls::kMaxTopTokens,
          request.alternatives);
  check_logit_settings(request, limits);
}

uint64_t fresh_seed() {
  thread_local std::mt19937_64 generator(std::random_device{}());
  return generator();
}

}  // namespace tonic
