#include "generate.h"

#include <algorithm>
#include <cstdio>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "engine/generate.h"
#include "engine/model_runner.h"
#include "engine/shared_steps.h"
#include "grammar/grammar.h"
#include "model_source.h"
#include "output.h"

namespace tonic {

Sampling SamplingFlags::over(const Sampling& defaults) const {
  return {.seed = seed.value_or(fresh_seed()),
          .temperature = temperature.value_or(defaults.temperature),
          .top_p = top_p.value_or(defaults.top_p),
          .top_k = top_k.value_or(defaults.top_k),
          .min_p = min_p.value_or(defaults.min_p),
          .repetition_penalty = repetition_penalty.value_or(defaults.repetition_penalty)};
}

PrintedReply print_reply(Runner& runner, Scheduler& scheduler, const Completion& completion,
                         const Tokenizer& tokenizer, const volatile std::sig_atomic_t* interrupted) {
  Choice choice(completion, 0, tokenizer);
  PrintedReply reply;
  bool is_reasoning = false;
  generate(runner, scheduler, completion.request_for(0), [&](Update update) {
    if (update.finish == Finish::none && interrupted != nullptr && *interrupted != 0) {
      update.finish = Finish::length;
    }
    choice.accept(std::move(update));
    const Delta delta = choice.take_delta();
    const Message& message = delta.message;
    fmt::print(stderr, "{}", message.reasoning);
    is_reasoning |= !message.reasoning.empty();
    if (!message.content.empty() && std::exchange(is_reasoning, false)) fmt::print(stderr, "\n\n");
    fmt::print("{}", message.content);
    require(std::fflush(stdout) == 0, "cannot write to standard output");
    reply.content += message.content;
    reply.finish = delta.finish;
    return reply.finish == Finish::none;
  });
  print_line("");
  return reply;
}

namespace {

int generate_as_rank(const GenerateOptions& options, const Ranks& ranks) {
  const ModelSource source = leader_first(ranks, [&] { return ModelSource::open(options.model); });
  const Tokenizer tokenizer = source.tokenizer();
  Request request{.prompt = tokenizer.encode(options.prompt),
                  .max_tokens = options.max_tokens,
                  .sampling = options.sampling.over(source.sampling_defaults(options.generation_config)),
                  .stop_tokens = source.eos_ids(tokenizer)};
  const ModelSpec& spec = source.spec();
  if (!options.json_schema.empty()) {
    request.grammar =
        grammar_of_schema(Vocabulary::of(tokenizer, spec.vocabulary), read_json(options.json_schema));
  }
  check(request, {.vocabulary = spec.vocabulary, .context = spec.context});

  const int64_t context = std::min(spec.context, std::ssize(request.prompt) + options.max_tokens);
  const LoadedModel loaded = load_model(source, options.device, context, ranks);
  ModelRunner own(*loaded.model, {.max_sequences = 1, .sharers = loaded.sharers});
  share_steps(ranks, own, [&](Runner& runner) {
    Scheduler scheduler(runner.limits());
    const Completion completion{
        .endpoint = Endpoint::text, .prompts = {{request.prompt}}, .settings = request};
    const PrintedReply reply = print_reply(runner, scheduler, completion, tokenizer);
    require(!request.grammar || Json::accept(reply.content), "the JSON is cut short: raise --max-tokens");
  });
  return 0;
}

}  // namespace

void run_generate(const GenerateOptions& options) {
  run_on_ranks(options.device, std::bind_front(generate_as_rank, options));
}

}  // namespace tonic
