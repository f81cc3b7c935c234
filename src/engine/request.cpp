#include "engine/request.h"

#include <cmath>
#include <random>

#include "core/error.h"
#include "ops/records.h"

namespace tonic {

void check(const Request& request, const Limits& limits) {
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
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p must be from 0 to 1, not {}", sampling.top_p);
  require(sampling.top_k >= 0, "top_k cannot be negative");
  require(request.alternatives >= 0 && request.alternatives <= SamplingControls::kMaxTopTokens,
          "a token can have 0 to {} alternatives, not {}", SamplingControls::kMaxTopTokens,
          request.alternatives);
}

uint64_t fresh_seed() {
  thread_local std::mt19937_64 generator(std::random_device{}());
  return generator();
}

}  // namespace tonic
