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

// An adapter may bring its own template, stop tokens and sampling defaults.
std::shared_ptr<ServedModel> text_side(const std::string& name, const ModelSource& source,
                                       const ServeOptions& options) {
  const Tokenizer tokenizer = with_chat_template(
      source.checkpoint() != nullptr ? source.tokenizer() : train_bpe({}, kMinTrainedVocab),
      options.chat_template);
  auto served = std::make_shared<ServedModel>(name, tokenizer, source.eos_ids(tokenizer), options.text);
  served->default_sampling = source.sampling_defaults(options.generation_config);
  return served;
}

// A client learns why an adapter is refused, but not where the server keeps its files.
OpenedAdapter open_adapter(const Generator& generator, const ServeOptions& options, const std::string& name,
                           const std::string& path) try {
  const NamedAdapter adapter = generator.adapters().open_within_folder(name, path);
  const AdapterBank& bank = *generator.adapter_bank();
  const auto contents = std::make_shared<const AdapterBank::Contents>(adapter.contents_for(bank));
  return {text_side(name, adapter.source, options),
          [&bank, contents](int slot) { bank.upload(slot, *contents); }};
} catch (const Error& error) {
  fail("{}", generator.adapters().without_local_paths(error.what()));
}

void serve_as_rank(const ServeOptions& options, const Ranks& ranks) {
  check_exposure(options.api.access, options.host);
  const ModelSource source = leader_first(ranks, [&] {
    return options.allow_preset ? ModelSource::open_or_preset(options.model, "")
                                : ModelSource::open(options.model);
  });
  if (!ranks.leads()) return Generator::run(source, options, ranks, {});
  const auto served =
      text_side(options.served_name.empty() ? source.name() : options.served_name, source, options);
  describe_defaults(served->default_sampling);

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
    for (const NamedAdapter& adapter : generator.adapters().listed())
      api_options.adapters.push_back(text_side(adapter.name, adapter.source, options));
    if (!options.adapters.folder.empty())
      api_options.open_adapter = std::bind_front(open_adapter, std::cref(generator), std::cref(options));
    Api api(server, generator.runner(), *served, std::move(api_options));
    std::signal(SIGPIPE, SIG_IGN);
    server.stop_on_signals();
    fmt::print(stderr, "Serving {} at {}\n", served->name, server.url());
    server.run(api);
  });
}

}  // namespace

void run_serve(ServeOptions options) {
  options.draft.allows_preset = options.allow_preset;
  run_on_ranks(options.device, [&](const Ranks& ranks) {
    serve_as_rank(options, ranks);
    return 0;
  });
}

}  // namespace tonic
