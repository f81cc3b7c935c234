#include <csignal>

#include <malloc.h>

#include "commands.h"
#include "core/host.h"
#include "core/sizes.h"
#include "text/bpe_trainer.h"

namespace tonic {
namespace {

void describe_capacity(const Model& model, const Limits& limits, int64_t cache_bytes) {
  fmt::print(stderr, "KV cache: {} tokens in {}, for up to {} sequences of {} tokens\n",
             limits.pages / limits.groups.count() * kPageTokens, format_bytes(cache_bytes), limits.sequences,
             limits.context);
  if (limits.state_slots > 0) {
    fmt::print(stderr, "Recurrent state: {} slots in {}\n", limits.state_slots,
               format_bytes(limits.state_slots * CacheLayout(model).slot_bytes()));
  }
  if (limits.context < model.format().context) {
    fmt::print(stderr, "The cache cannot hold the full context of {} tokens\n", model.format().context);
  }
}

void describe_defaults(const Sampling& sampling) {
  if (sampling == kNeutralSampling) return;
  fmt::print(stderr,
             "Defaults from generation_config.json: temperature {}, top_p {}, top_k {}, min_p {}, "
             "repetition_penalty {}\n",
             sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p,
             sampling.repetition_penalty);
}

void serve_as_rank(const ServeOptions& options, const Ranks& ranks) {
  check_exposure(options.api.access, options.host);
  const ModelSource source = leader_first(ranks, [&] {
    return options.allow_preset ? ModelSource::open_or_preset(options.model, "")
                                : ModelSource::open(options.model);
  });
  if (!ranks.leads()) return Generator::run(source, options, ranks, {});
  const Tokenizer tokenizer = with_chat_template(
      source.checkpoint() != nullptr ? source.tokenizer() : train_bpe({}, kMinTrainedVocab),
      options.chat_template);
  ServedModel served(options.served_name.empty() ? source.name() : options.served_name, tokenizer,
                     source.eos_ids(tokenizer), options.text);
  served.default_sampling = source.sampling_defaults(options.generation_config);
  describe_defaults(served.default_sampling);

  // A port that is taken is reported before the weights are read. Early clients wait in the backlog.
  HttpLimits http = options.http;
  ApiOptions api_options = options.api;
  fit_to_memory(available_host_bytes(), http, api_options);
  HttpServer server(options.host, options.port, http);
  allow_many_files();

  // malloc would put off merging a worker's millions of small blocks until some thread frees a large one of
  // that worker's, and that is often the thread which serves every connection.
  mallopt(M_MXFAST, 0);
  Generator::run(source, options, ranks, [&](Generator& generator) {
    describe_capacity(generator.model(), generator.runner().limits(), generator.cache_bytes());
    if (const std::string drafters = generator.drafter().describe(); !drafters.empty())
      fmt::print(stderr, "Drafting with {}\n", drafters);
    Api api(server, generator.runner(), served, api_options);
    std::signal(SIGPIPE, SIG_IGN);
    server.stop_on_signals();
    fmt::print(stderr, "Serving {} at {}\n", served.name, server.url());
    server.run(api);
  });
}

}  // namespace

void run_serve(const ServeOptions& options) {
  run_on_ranks(options.device, [&](const Ranks& ranks) {
    serve_as_rank(options, ranks);
    return 0;
  });
}

}  // namespace tonic
