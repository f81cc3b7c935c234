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

std::string print_reply(Runner& runner, Scheduler& scheduler, Request request, StreamDecoder decoder,
                        const volatile std::sig_atomic_t* interrupted) {
  std::string reply;
  const auto print = [&](const std::string& text) {
    fmt::print("{}", text);
    require(std::fflush(stdout) == 0, "cannot write to standard output");
    reply += text;
  };
  generate(runner, scheduler, std::move(request), [&](const Update& update) {
    if (update.finish == Finish::stop) return false;
    for (const Token& token : update.tokens) print(decoder.push(token.id));
    return interrupted == nullptr || *interrupted == 0;
  });
  print(decoder.finish());
  print_line("");
  return reply;
}

namespace {

int generate_as_rank(const GenerateOptions& options, const Ranks& ranks) {
  const ModelSource source = leader_first(ranks, [&] { return ModelSource::open(options.model); });
  const Tokenizer tokenizer = source.tokenizer();
  Request request{.prompt = tokenizer.encode(options.prompt),
                  .max_tokens = options.max_tokens,
                  .sampling = options.sampling.sampling(),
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
    print_reply(runner, scheduler, std::move(request),
                StreamDecoder(tokenizer, {.skip_special = true, .continuation = true}));
  });
  return 0;
}

}  // namespace

void run_generate(const GenerateOptions& options) {
  run_on_ranks(options.device, std::bind_front(generate_as_rank, options));
}

}  // namespace tonic
