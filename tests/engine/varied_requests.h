#pragma once

// A small model, and requests that use each of the engine's features.

#include <map>

#include "core/random.h"
#include "engine/generate.h"
#include "engine/scheduler.h"
#include "grammar/grammar.h"
#include "spec/model_spec.h"

namespace tonic {

inline ModelSpec small_spec() {
  const LayerSpec layer{.mixer = AttentionSpec{.heads = 4, .kv_heads = 2, .head_dim = 8},
                        .feed_forward = {.intermediate = 48}};
  return {.vocabulary = 97, .hidden = 32, .context = 80, .layers = {layer, layer}};
}

constexpr int32_t kEnd = 96;

// Each token but the last is a character, from the space on.
inline std::shared_ptr<const Grammar> grammar_of(std::string_view pattern) {
  std::vector<std::string> tokens(kEnd + 1);
  for (int32_t id = 0; id < kEnd; ++id) tokens[id] = static_cast<char>(' ' + id);
  GrammarBuilder builder(std::make_shared<Vocabulary>(tokens));
  const Rule reply = builder.regex(pattern);
  return std::move(builder).build(reply);
}

inline Request varied_request(uint64_t seed) {
  const Random random(seed);
  Request request{.max_tokens = static_cast<int64_t>(5 + random.below(0, 30)),
                  .sampling = {.seed = seed, .temperature = seed % 3 == 0 ? 0.0F : 1.0F},
                  .score_prompt = seed % 2 == 0,
                  .alternatives = static_cast<int32_t>(seed % 4)};
  for (uint64_t i = 0; i <= random.below(1, 40); ++i) request.prompt.push_back(Random(seed / 6).below(i, 97));
  if (seed % 4 == 1) request.sampling.top_p = 0.7F;
  if (seed % 5 == 1) request.sampling.frequency_penalty = 1;
  if (seed % 7 == 1) request.grammar = grammar_of("([a-f]+ )*");
  return request;
}

inline std::vector<Token> run_alone(Runner& runner, const Request& request) {
  std::vector<Token> tokens;
  generate(runner, request, [&](const Update& update) {
    tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
    return true;
  });
  return tokens;
}

inline std::map<RequestId, std::vector<Token>> drain(Runner& runner, Scheduler& scheduler) {
  std::map<RequestId, std::vector<Token>> replies;
  while (!scheduler.idle()) {
    while (scheduler.can_plan()) runner.start(scheduler.plan());
    for (const Update& update : scheduler.advance(runner.finish())) {
      std::ranges::copy(update.tokens, std::back_inserter(replies[update.request]));
    }
  }
  return replies;
}

}  // namespace tonic
