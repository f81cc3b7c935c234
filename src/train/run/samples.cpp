#include "train/run/samples.h"

#include <algorithm>

#include "engine/generate.h"

namespace tonic {

std::optional<Prompt> opening_of(std::span<const Excerpt> excerpts) {
  constexpr int64_t kTextTokens = 10;
  constexpr int64_t kMostTokens = 512;
  for (const Excerpt& excerpt : excerpts) {
    const auto answer = std::ranges::find_if(excerpt.targets, [](int32_t id) { return id != kNoTarget; });
    const int64_t untrained = answer - excerpt.targets.begin();
    const int64_t length = untrained > 0 ? untrained + 1 : std::min(kTextTokens, excerpt.size() / 2);
    if (length > 1 && length < std::min(excerpt.size(), kMostTokens)) {
      return Prompt(excerpt.tokens.begin(), excerpt.tokens.begin() + length);
    }
  }
  return std::nullopt;
}

std::vector<TextSample> draw_samples(DataParallel& replicas, const Tokenizer& tokenizer,
                                     std::span<const Prompt> prompts, int64_t max_tokens,
                                     const std::vector<int32_t>& stop_tokens) {
  constexpr int64_t kStepTokens = 64;  // Small, since the trainer has taken nearly all the memory.
  const auto longest = std::ssize(std::ranges::max(prompts, {}, &Prompt::size));
  const EngineOptions options{
      .max_sequences = 1, .step_tokens = kStepTokens, .cache_tokens = longest + max_tokens};

  std::vector<TextSample> samples;
  replicas.with_runner(options, [&](Runner& runner) {
    for (const Prompt& prompt : prompts) {
      std::vector<int32_t> ids;
      generate(runner,
               {.prompt = prompt,
                .max_tokens = max_tokens,
                .sampling = {.seed = samples.size(), .temperature = 0.7F},
                .stop_tokens = stop_tokens},
               [&](const Update& update) {
                 for (const Token& token : update.tokens) ids.push_back(token.id);
                 return true;
               });
      samples.push_back({tokenizer.decode(prompt), tokenizer.decode(ids, {.continuation = true})});
    }
  });
  return samples;
}

}  // namespace tonic
