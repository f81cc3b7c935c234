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

namespace {

EngineOptions shared_among(int sharers, EngineOptions engine) {
  engine.sharers = sharers;
  return engine;
}

}  // namespace

Generator::Parts::Parts(const ModelSource& source, const GeneratorOptions& options, const Ranks& ranks)
    : drafter(
          leader_first(ranks, [&] { return DrafterSource(source, options.draft, options.device.dtype); })),
      adapters(leader_first(ranks, [&] { return AdapterSet(source, options.adapters); })),
      loaded(load_model(source, options.device, options.context, ranks)),
      bank(adapters.load(loaded)),
      drafter_model(drafter.load(loaded)),
      runner(*loaded.model, shared_among(loaded.sharers, drafter.amend(options.engine)), drafter_model.get(),
             bank.get()) {}

void Generator::run(const ModelSource& source, const GeneratorOptions& options, const Ranks& ranks,
                    const std::function<void(Generator&)>& use) {
  Parts parts(source, options, ranks);
  share_steps(ranks, parts.runner, [&](Runner& runner) {
    Generator generator(parts, runner);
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
