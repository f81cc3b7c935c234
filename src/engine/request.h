#pragma once

// What goes into the engine and what comes out: token ids, never text.

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "engine/drafts/drafts.h"
#include "model/cache_groups.h"

namespace tonic {

struct Grammar;

using RequestId = uint64_t;
using GroupId = uint64_t;  // Of the requests that one client has made at once, such as a prompt's choices.

// Each draw is keyed by the seed and the token's position, so a reply does not depend on the load.
struct Sampling {
  uint64_t seed = 0;
  float temperature = 0;  // Zero takes the likeliest token.
  float top_p = 1;
  int32_t top_k = 0;  // Zero keeps every token.
  float min_p = 0;    // Drops the tokens with less than this share of the best one's probability.

  // Divides a positive logit, or multiplies a negative one, of each token in the prompt or the reply.
  float repetition_penalty = 1;

  // Taken from the logit of each token in the reply: once, and for each time that it occurs.
  float presence_penalty = 0;
  float frequency_penalty = 0;

  bool operator==(const Sampling&) const = default;
};

constexpr size_t kMaxLogitBiases = 1024;

struct LogitBias {
  int32_t token;
  float bias;
};

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 0;  // The end of the context may come first.
  Sampling sampling;
  std::vector<int32_t> stop_tokens;

  bool score_prompt = false;  // Also reports the prompt's tokens, from the second on.
  int32_t alternatives = 0;   // How many of the likeliest tokens to report beside each one.

  std::vector<LogitBias> logit_bias;
  int64_t min_tokens = 0;  // Before a stop token.
  std::shared_ptr<const Grammar> grammar;

  int32_t adapter = 0;  // Unless zero, a slot of the runner's AdapterBank.

  std::string cache_salt;  // Only requests with the same one, and the same adapter, share cached prefixes.
};

// Log-probabilities are the model's own, before the temperature, biases, penalties and grammar.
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
  length,  // Of max_tokens or of the context. Or the grammar allows no further token.
  error,   // It cannot go on. Other requests are unaffected.
};

// What a step gave a request. Each token is reported once, in order. An update has at most one token of the
// reply, which comes last, so a step that accepts drafts gives several.
struct Update {
  RequestId request;
  std::vector<Token> tokens;
  Finish finish = Finish::none;
  int64_t cached_tokens = 0;   // How many of the prompt's tokens came from the prefix cache.
  std::exception_ptr failure;  // With Finish::error.
  bool was_drafted = false;
};

// The sizes that an engine is built for, with sequences <= step_outputs <= step_tokens.
struct Limits {
  int64_t vocabulary;
  int64_t context;       // Of one sequence. The pages can hold one this long.
  int64_t pages;         // In the KV cache.
  int64_t sequences;     // Running at once.
  int64_t step_tokens;   // Computed in one step.
  int64_t step_outputs;  // Rows of logits in one step.

  // Unless zero, keeps a step short while some client is waiting for its next token.
  int64_t prompt_tokens_beside_replies = 0;

  CacheGroups groups;
  int64_t state_slots = 0;  // With recurrent layers: one for each running sequence, and snapshots.
  bool caches_prefixes = true;
  bool overlaps_steps = false;  // The device runs a step while the host prepares the next.
  int32_t adapters = 0;
  DraftLimits drafts;
};

// Whether any of its settings takes AdjustLogits.
bool needs_logit_processor(const Request& request);

// Throws an Error unless the request is safe to hand to kernels and can run to its end.
void check(const Request& request, const Limits& limits);

// For a request that names no seed.
uint64_t fresh_seed();

}  // namespace tonic
