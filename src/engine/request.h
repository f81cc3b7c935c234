#pragma once

// What goes into the engine and what comes out: token ids, never text.

#include <cstdint>
#include <vector>

namespace tonic {

using RequestId = uint64_t;

// Each draw is keyed by the seed and the token's position, so a reply does not depend on the load.
struct Sampling {
  uint64_t seed = 0;
  float temperature = 0;  // Zero takes the likeliest token.
  float top_p = 1;
  int32_t top_k = 0;  // Zero keeps every token.
};

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 0;  // The end of the context may come first.
  Sampling sampling;
  std::vector<int32_t> stop_tokens;

  bool score_prompt = false;  // Also reports the prompt's tokens, from the second on.
  int32_t alternatives = 0;   // How many of the likeliest tokens to report beside each one.
};

// Log-probabilities are the model's own, before the temperature.
struct Candidate {
  int32_t id;
  float logprob;

  bool operator==(const Candidate&) const = default;
};

struct Token {
  int32_t id;
  float logprob;
  std::vector<Candidate> alternatives;  // Best first.

  bool operator==(const Token&) const = default;
};

enum class Finish : uint8_t {
  none,
  stop,    // The last token is one of the stop tokens.
  length,  // Of max_tokens or of the context.
};

// What one step gave a request. Each token is reported once, in order.
struct Update {
  RequestId request;
  std::vector<Token> tokens;
  Finish finish = Finish::none;
};

// The sizes that an engine is built for, with sequences <= step_outputs <= step_tokens.
struct Limits {
  int64_t vocabulary;
  int64_t context;       // Of one sequence. The pages can hold one this long.
  int64_t pages;         // In the KV cache.
  int64_t sequences;     // Running at once.
  int64_t step_tokens;   // Computed in one step.
  int64_t step_outputs;  // Rows of logits in one step.
};

// Throws an Error unless the request is safe to hand to kernels and can run to its end.
void check(const Request& request, const Limits& limits);

// For a request that names no seed.
uint64_t fresh_seed();

}  // namespace tonic
