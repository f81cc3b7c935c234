#include "serve.h"

#include <csignal>

#include "core/sizes.h"
#include "model_source.h"

namespace tonic {
namespace {

void describe_capacity(const Model& model, const ModelRunner& runner) {
  const Limits& limits = runner.limits();
  fmt::print(stderr, "KV cache: {} tokens in {}, for up to {} sequences of {} tokens\n",
             limits.pages / limits.groups.count() * kPageTokens, format_bytes(runner.cache_bytes()),
             limits.sequences, limits.context);
  if (limits.context < model.format().context) {
    fmt::print(stderr, "The cache cannot hold the full context of {} tokens\n", model.format().context);
  }
}

}  // namespace

void run_serve(const ServeOptions& options) {
  check_exposure(options.api.access, options.host);
  const ModelSource source = ModelSource::open(options.model);
  const Tokenizer tokenizer = source.tokenizer();
  ServedModel served{.name = options.served_name.empty() ? source.name() : options.served_name,
                     .tokenizer = tokenizer,
                     .chat_template = ChatTemplate::of(tokenizer),
                     .eos_ids = source.eos_ids(tokenizer),
                     .allow_special_tokens = options.allow_special_tokens};

  // A port that is taken is reported before the weights are read. Early clients wait in the backlog.
  HttpServer server(options.host, options.port);
  const LoadedModel loaded = load_model(source, options.device, options.context);
  ModelRunner runner(*loaded.model, options.engine);
  describe_capacity(*loaded.model, runner);

  const std::string ready = fmt::format("Serving {} at {}\n", served.name, server.url());
  Api api(server, runner, std::move(served), options.api);
  std::signal(SIGPIPE, SIG_IGN);
  server.stop_on_signals();
  std::fputs(ready.c_str(), stderr);
  server.run(api);
}

}  // namespace tonic
