#include "runtime/evaluate.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/error.h"
#include "data/in_order.h"
#include "train/step/comparer.h"
#include "train/step/scorer.h"

namespace tonic {
namespace {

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

int64_t longest_window(const EvalOptions& options, const ModelSpec& spec) {
  require(options.seq_len <= spec.context, "--seq-len {} is past the model's context of {}", options.seq_len,
          spec.context);
  return options.seq_len > 0 ? options.seq_len : spec.usual_context();
}

// Calls score(examples, windows) for each batch of documents. Returns all of an Evaluation but its nats.
template <class Score>
Evaluation for_each_window(const ModelSource& source, const EvalOptions& options, int64_t vocabulary,
                           int64_t max_window, bool every_token, const Score& score) {
  std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  if (tokenizer) tokenizer = with_chat_template(*tokenizer, options.chat_template);
  Evaluation result;
  const auto visit = [&](const Source& /*source*/, std::span<const Example> examples) {
    std::vector<Excerpt> windows;
    for (const Example& example : examples) {
      (every_token ? example.whole() : example.trained()).cut(max_window, windows);
      result.tokens += (every_token ? example.whole() : example.trained()).trained();
      result.text_bytes += example.text_bytes;
    }
    score(examples, windows);
  };
  result.summaries = for_each_example(options.data, tokenizer ? &*tokenizer : nullptr,
                                      {.vocabulary = vocabulary,
                                       .seq_len = max_window,
                                       .documents = options.limit > 0 ? options.limit : InOrder::kAll},
                                      visit);
  require(result.tokens > 0, "{} holds no document of two tokens or more, and no chat with an answer",
          fmt::join(options.data.sources, ", "));
  return result;
}

// Two models, which are loaded once there is something to compare them on.
class ModelPair {
 public:
  ModelPair(const ModelSource& source, const ModelSource& reference, const DeviceOptions& device,
            int64_t context)
      : source_(source), reference_(reference), device_(device), context_(context) {}

  void compare(std::span<const Excerpt> windows) {
    while (loaded_.size() < 2)
      loaded_.push_back(load_model(loaded_.empty() ? source_ : reference_, device_, context_));
    const int64_t rows = batch_rows(windows, loaded_[0].backend->info());
    if (!comparer_ || comparer_->rows() < rows) {
      comparer_.emplace(*loaded_[0].model, *loaded_[1].model, rows);
      require_memory(*loaded_[0].backend, comparer_->bytes(),
                     fmt::format("comparing {} tokens at a time (see --seq-len)", rows));
      comparer_->allocate();
    }
    total_ += comparer_->compare(windows);
  }

  ModelComparison result(Evaluation counts = {}) const {
    counts.tokens = total_.targets;
    const auto targets = static_cast<double>(total_.targets);
    ModelComparison result{counts, counts, total_.divergence / targets, total_.agreements / targets};
    result.model.nats = total_.nats;
    result.reference.nats = total_.reference_nats;
    return result;
  }

 private:
  const ModelSource& source_;
  const ModelSource& reference_;
  const DeviceOptions& device_;
  int64_t context_;
  std::vector<LoadedModel> loaded_;
  std::optional<Comparer> comparer_;
  Comparison total_;
};

}  // namespace

Evaluation evaluate(const ModelSource& source, const EvalOptions& options, const LogprobSink& sink) {
  const int64_t max_window = longest_window(options, source.spec());
  std::optional<LoadedModel> loaded;  // Once there are documents, so that bad data is refused at once.
  std::optional<AllocatedScorer> scoring;
  double nats = 0;
  const auto score = [&](std::span<const Example> examples, std::span<const Excerpt> windows) {
    if (!loaded) loaded = load_model(source, options.device, max_window);
    // A batch of a whole context may take far more memory than the documents need, so it grows with them.
    const int64_t rows = batch_rows(windows, loaded->backend->info());
    if (!scoring || scoring->scorer.batch().rows() < rows) scoring.emplace(*loaded->model, rows);
    std::vector<float> logprobs;
    nats += scoring->scorer.score(windows, &logprobs).nats;
    if (!sink) return;
    for (std::span<const float> rest = logprobs; const Example& example : examples) {
      sink(example, rest.first(example.whole().size()));
      rest = rest.subspan(example.whole().size());
    }
  };
  Evaluation result =
      for_each_window(source, options, source.spec().vocabulary, max_window, sink != nullptr, score);
  result.nats = nats;
  return result;
}

ModelComparison compare(const ModelSource& source, const ModelSource& reference, const EvalOptions& options) {
  require_same_tokens(source, reference, "--against");
  const int64_t max_window =
      std::min(longest_window(options, source.spec()), longest_window(options, reference.spec()));
  ModelPair pair(source, reference, options.device, max_window);
  return pair.result(for_each_window(
      source, options, std::min(source.spec().vocabulary, reference.spec().vocabulary), max_window,
      /*every_token=*/false, [&](std::span<const Example> /*examples*/, std::span<const Excerpt> windows) {
        pair.compare(windows);
      }));
}

ModelComparison compare(const ModelSource& source, const ModelSource& reference,
                        std::span<const Excerpt> windows, const DeviceOptions& device) {
  ModelPair pair(source, reference, device, std::ranges::max(windows, {}, &Excerpt::size).size());
  pair.compare(windows);
  return pair.result();
}

}  // namespace tonic
