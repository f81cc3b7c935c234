#include "eval.h"

#include <algorithm>
#include <numbers>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/examples.h"
#include "model_source.h"
#include "output.h"
#include "train/scorer.h"

namespace tonic {
namespace {

// What it takes to score batches of `rows` tokens with a model that is on its device.
class Judge {
 public:
  Judge(const Model& model, int64_t rows) : rows_(rows), pool_(model.backend()), scorer_(pool_, model, rows) {
    Executable& executable = scorer_.executable();
    require_memory(model.backend(), pool_.bytes() + executable.arena_bytes(),
                   fmt::format("scoring {} tokens at a time (see --seq-len)", rows));
    pool_.allocate();
    arena_ = model.backend().allocate(executable.arena_bytes());
    executable.bind(arena_.get());
  }

  int64_t rows() const { return rows_; }
  Scorer& scorer() { return scorer_; }

 private:
  int64_t rows_;
  Pool pool_;
  Scorer scorer_;
  DeviceMemory arena_;
};

// The longest window, or as many tokens as keep the device busy, if there are so many.
int64_t batch_rows(std::span<const Excerpt> windows, const DeviceInfo& device) {
  int64_t longest = 1;
  int64_t tokens = 0;
  for (const Excerpt& window : windows) {
    longest = std::max(longest, window.size());
    tokens += window.size();
  }
  return std::max(longest, std::min<int64_t>(device.is_host ? 2048 : 16384, tokens));
}

// As doubles, like the server's, so that the two are equal as JSON numbers too.
void print_logprobs(std::span<const Example> examples, std::span<const float> logprobs) {
  for (const Example& example : examples) {
    const std::span<const float> own = logprobs.first(example.whole().size());
    logprobs = logprobs.subspan(own.size());
    Json::array_t values = {Json()};
    values.insert(values.end(), own.begin(), own.end());
    Json line = {{"ids", example.ids}, {"logprobs", std::move(values)}};
    if (example.is_chat) line["trained"] = example.trained_flags();
    print_json(line);
  }
}

void print_evaluation(const Evaluation& result, bool as_json) {
  const double bits_per_byte = result.nats / std::numbers::ln2 / static_cast<double>(result.text_bytes);
  if (as_json) {
    print_json({{"tokens", result.tokens},
                {"loss", result.loss()},
                {"perplexity", result.perplexity()},
                {"bits_per_byte", result.text_bytes > 0 ? Json(bits_per_byte) : Json()}});
    return;
  }
  print_line(fmt::format("tokens         {}\nloss           {:.4f}\nperplexity     {:.3f}", result.tokens,
                         result.loss(), result.perplexity()));
  if (result.text_bytes > 0) print_line(fmt::format("bits per byte  {:.4f}", bits_per_byte));
}

}  // namespace

Evaluation evaluate(const ModelSource& source, const EvalOptions& options) {
  const int64_t context = source.spec().context;
  require(options.seq_len <= context, "--seq-len {} is past the model's context of {}", options.seq_len,
          context);
  const int64_t max_window = options.seq_len > 0 ? options.seq_len : context;
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();

  std::optional<LoadedModel> loaded;  // Once there are documents, so that bad data is refused at once.
  std::optional<Judge> judge;
  Score total;
  int64_t text_bytes = 0;
  const auto score = [&](const Source& /*source*/, std::span<const Example> examples) {
    std::vector<Excerpt> windows;
    for (const Example& example : examples) {
      (options.logprobs ? example.whole() : example.trained()).cut(max_window, windows);
      text_bytes += example.text_bytes;
    }
    if (!loaded) loaded = load_model(source, options.device, max_window);
    // A batch of a whole context may take far more memory than the documents need, so it grows with them.
    const int64_t rows = batch_rows(windows, loaded->backend->info());
    if (!judge || judge->rows() < rows) judge.emplace(*loaded->model, rows);
    std::vector<float> logprobs;
    total += judge->scorer().score(windows, &logprobs);
    if (options.logprobs) print_logprobs(examples, logprobs);
  };
  for_each_example(options.data, tokenizer ? &*tokenizer : nullptr, source.spec().vocabulary, score,
                   options.limit > 0 ? options.limit : kEveryExample);

  require(total.targets > 0, "{} holds no document of two tokens or more, and no chat with an answer",
          fmt::join(options.data.sources, ", "));
  return {.tokens = total.targets, .nats = total.nats, .text_bytes = text_bytes};
}

void run_eval(const EvalOptions& options) {
  const Evaluation result = evaluate(options.allow_preset ? ModelSource::open_or_preset(options.model, "")
                                                          : ModelSource::open(options.model),
                                     options);
  if (!options.logprobs) print_evaluation(result, options.json);
}

}  // namespace tonic
