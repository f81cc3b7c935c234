#include "eval.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "model_source.h"
#include "output.h"
#include "train/scorer.h"

namespace tonic {
namespace {

// As doubles, like the server's, so that the two are equal as JSON numbers too.
void print_logprobs(Document document, std::span<const float> logprobs) {
  Json::array_t values = {Json()};
  values.insert(values.end(), logprobs.begin(), logprobs.end());
  print_json({{"ids", Json::array_t(document.begin(), document.end())}, {"logprobs", std::move(values)}});
}

void print_score(const Score& score, int64_t text_bytes, bool as_json) {
  const double perplexity = std::exp(score.loss());
  const double bits_per_byte = score.nats / std::numbers::ln2 / static_cast<double>(text_bytes);
  if (as_json) {
    print_json({{"tokens", score.targets},
                {"loss", score.loss()},
                {"perplexity", perplexity},
                {"bits_per_byte", text_bytes > 0 ? Json(bits_per_byte) : Json()}});
    return;
  }
  print_line(fmt::format("tokens         {}\nloss           {:.4f}\nperplexity     {:.3f}", score.targets,
                         score.loss(), perplexity));
  if (text_bytes > 0) print_line(fmt::format("bits per byte  {:.4f}", bits_per_byte));
}

}  // namespace

void run_eval(const EvalOptions& options) {
  const ModelSource source = ModelSource::open(options.model);
  const int64_t context = source.spec().context;
  require(options.seq_len <= context, "--seq-len {} is past the model's context of {}", options.seq_len,
          context);
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  const Corpus corpus =
      Corpus::load(options.data, tokenizer ? &*tokenizer : nullptr, source.spec().vocabulary);

  const int64_t longest = std::ssize(std::ranges::max(corpus.documents(), {}, &Document::size));
  const int64_t window = std::min(options.seq_len > 0 ? options.seq_len : context, longest - 1);
  const auto [backend, model] = load_model(source, options.device, window);

  const int64_t efficient_rows = backend->info().is_host ? 2048 : 16384;
  Pool pool(*backend);
  Scorer scorer(pool, *model, window, std::max(window, std::min(efficient_rows, corpus.tokens())));
  require_memory(*backend, pool.bytes() + scorer.executable().arena_bytes(),
                 fmt::format("scoring windows of {} tokens (see --seq-len)", window));
  pool.allocate();
  const DeviceMemory arena = backend->allocate(scorer.executable().arena_bytes());
  scorer.executable().bind(arena.get());

  if (options.logprobs) {
    scorer.score(corpus.documents(), print_logprobs);
  } else {
    print_score(scorer.score(corpus.documents()), corpus.text_bytes(), options.json);
  }
}

}  // namespace tonic
