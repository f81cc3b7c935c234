#include "runtime/generator.h"

#include <deque>

#include "engine/generate.h"
#include "engine/shared_steps.h"

namespace tonic {

Sampling SamplingOverrides::over(const Sampling& defaults) const {
  return {.seed = seed.value_or(fresh_seed()),
          .temperature = temperature.value_or(defaults.temperature),
          .top_p = top_p.value_or(defaults.top_p),
          .top_k = top_k.value_or(defaults.top_k),
          .min_p = min_p.value_or(defaults.min_p),
          .repetition_penalty = repetition_penalty.value_or(defaults.repetition_penalty)};
}

void Generator::run(const ModelSource& source, const GeneratorOptions& options, const Ranks& ranks,
                    const std::function<void(Generator&)>& use) {
  DrafterSource drafter =
      leader_first(ranks, [&] { return DrafterSource(source, options.draft, options.device.dtype); });
  const LoadedModel loaded = load_model(source, options.device, options.context, ranks);
  const std::unique_ptr<Model> drafter_model = drafter.load(loaded);
  EngineOptions engine = drafter.amend(options.engine);
  engine.sharers = loaded.sharers;
  ModelRunner own(*loaded.model, engine, drafter_model.get());
  share_steps(ranks, own, [&](Runner& runner) {
    Generator generator(*loaded.model, drafter, runner, own.cache_bytes());
    use(generator);
  });
}

void Generator::stream(const Completion& completion, const Tokenizer& tokenizer,
                       const std::function<void(const Delta&)>& on_delta,
                       const std::function<bool()>& is_interrupted) {
  Choice choice(completion, 0, tokenizer);
  const auto start = [&](int64_t /*index*/) { return completion.request_for(0); };
  generate(runner_, scheduler(), 1, start, [&](Update update) {
    if (update.finish == Finish::none && is_interrupted()) update.finish = Finish::length;
    choice.accept(std::move(update));
    on_delta(choice.take_delta());
    return !choice.has_finished();
  });
}

void Generator::complete(std::span<const Completion> completions, const Tokenizer& tokenizer,
                         const std::function<void(int64_t, const Delta&)>& on_reply) {
  std::deque<Choice> pending;
  int64_t done = 0;
  const auto start = [&](int64_t index) {
    pending.emplace_back(completions[index], 0, tokenizer);
    return completions[index].request_for(0);
  };
  generate(runner_, scheduler(), std::ssize(completions), start, [&](const Update& update) {
    Choice& choice = pending[update.request - done];
    choice.accept(update);
    const bool goes_on = !choice.has_finished();
    for (; !pending.empty() && pending.front().has_finished(); pending.pop_front())
      on_reply(done++, pending.front().delta());
    return goes_on;
  });
}

}  // namespace tonic
