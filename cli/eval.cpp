#include "eval.h"

#include <algorithm>
#include <numbers>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/in_order.h"
#include "model_source.h"
#include "output.h"
#include "train/comparer.h"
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
    if (example.has_prompt) line["trained"] = example.trained_flags();
    print_json(line);
  }
}

Json to_json(const Evaluation& result) {
  const double bits_per_byte = result.nats / std::numbers::ln2 / static_cast<double>(result.text_bytes);
  return {{"tokens", result.tokens},
          {"loss", result.loss()},
          {"perplexity", result.perplexity()},
          {"bits_per_byte", result.text_bytes > 0 ? Json(bits_per_byte) : Json()}};
}

// A column for each.
void print_table(const std::vector<Json>& results) {
  print_line(fmt::format("tokens         {}", results.front()["tokens"].dump()));
  for (const auto& [name, key, digits] : {std::tuple("loss", "loss", 4),
                                          {"perplexity", "perplexity", 3},
                                          {"bits per byte", "bits_per_byte", 4}}) {
    if (results.front()[key].is_null()) continue;
    std::vector<std::string> figures;
    for (const Json& result : results)
      figures.push_back(fmt::format("{:.{}f}", result[key].get<double>(), digits));
    print_line(fmt::format("{:<15}{}", name, fmt::join(figures, " against ")));
  }
}

int64_t longest_window(const EvalOptions& options, int64_t context) {
  require(options.seq_len <= context, "--seq-len {} is past the model's context of {}", options.seq_len,
          context);
  return options.seq_len > 0 ? options.seq_len : context;
}

// Calls score(examples, windows) for a batch of documents at a time. Returns all of an Evaluation but its
// nats.
template <class Score>
Evaluation for_each_window(const ModelSource& source, const EvalOptions& options, int64_t vocabulary,
                           int64_t max_window, const Score& score) {
  std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  if (tokenizer) tokenizer = with_chat_template(*tokenizer, options.chat_template);
  Evaluation result;
  const auto visit = [&](const Source& /*source*/, std::span<const Example> examples) {
    std::vector<Excerpt> windows;
    for (const Example& example : examples) {
      (options.logprobs ? example.whole() : example.trained()).cut(max_window, windows);
      result.tokens += (options.logprobs ? example.whole() : example.trained()).trained();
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

void print_summaries(const Evaluation& result) {
  for (const std::string& summary : result.summaries) fmt::print(stderr, "Data: {}\n", summary);
}

// One may have tokens that the other lacks, such as a fine-tune's new marks of turns.
void require_same_tokens(const ModelSource& one, const ModelSource& other) {
  const std::optional<Tokenizer> first = one.tokenizer_if_any();
  const std::optional<Tokenizer> second = other.tokenizer_if_any();
  for (int32_t id = 0; first && second && id < std::min(first->vocab_size(), second->vocab_size()); ++id) {
    require(first->token_bytes(id) == second->token_bytes(id) ||
                (first->is_special(id) && second->is_special(id)),
            "--against needs two models with the same tokenizer, but {} and {} differ at token {}",
            one.name(), other.name(), id);
  }
}

void compare(const ModelSource& source, const ModelSource& reference, const EvalOptions& options) {
  require_same_tokens(source, reference);
  const int64_t max_window =
      longest_window(options, std::min(source.spec().context, reference.spec().context));
  std::vector<LoadedModel> loaded;
  std::optional<Comparer> comparer;
  Comparison total;
  Evaluation result = for_each_window(
      source, options, std::min(source.spec().vocabulary, reference.spec().vocabulary), max_window,
      [&](std::span<const Example> /*examples*/, std::span<const Excerpt> windows) {
        while (loaded.size() < 2)
          loaded.push_back(load_model(loaded.empty() ? source : reference, options.device, max_window));
        const int64_t rows = batch_rows(windows, loaded[0].backend->info());
        if (!comparer || comparer->rows() < rows) {
          comparer.emplace(*loaded[0].model, *loaded[1].model, rows);
          require_memory(*loaded[0].backend, comparer->bytes(),
                         fmt::format("comparing {} tokens at a time (see --seq-len)", rows));
          comparer->allocate();
        }
        total += comparer->compare(windows);
      });
  print_summaries(result);

  result.nats = total.nats;
  Json ours = to_json(result);
  result.nats = total.reference_nats;
  const Json theirs = to_json(result);
  const double divergence = total.divergence / static_cast<double>(total.targets);
  const double agreement = static_cast<double>(total.agreements) / static_cast<double>(total.targets);
  if (options.json) {
    ours.update({{"against", theirs}, {"kl", divergence}, {"top1_agreement", agreement}});
    return print_json(ours);
  }
  print_table({ours, theirs});
  print_line(fmt::format("KL             {:.5f}\ntop-1 agreement {:.1f}%", divergence, 100 * agreement));
}

}  // namespace

Evaluation evaluate(const ModelSource& source, const EvalOptions& options) {
  const int64_t max_window = longest_window(options, source.spec().context);
  std::optional<LoadedModel> loaded;  // Once there are documents, so that bad data is refused at once.
  std::optional<Judge> judge;
  double nats = 0;
  const auto score = [&](std::span<const Example> examples, std::span<const Excerpt> windows) {
    if (!loaded) loaded = load_model(source, options.device, max_window);
    // A batch of a whole context may take far more memory than the documents need, so it grows with them.
    const int64_t rows = batch_rows(windows, loaded->backend->info());
    if (!judge || judge->rows() < rows) judge.emplace(*loaded->model, rows);
    std::vector<float> logprobs;
    nats += judge->scorer().score(windows, &logprobs).nats;
    if (options.logprobs) print_logprobs(examples, logprobs);
  };
  Evaluation result = for_each_window(source, options, source.spec().vocabulary, max_window, score);
  result.nats = nats;
  return result;
}

void run_eval(const EvalOptions& options) {
  const auto open = [&](const std::string& model) {
    return options.allow_preset ? ModelSource::open_or_preset(model, "") : ModelSource::open(model);
  };
  if (!options.against.empty()) return compare(open(options.model), open(options.against), options);
  const Evaluation result = evaluate(open(options.model), options);
  print_summaries(result);
  if (!options.logprobs) options.json ? print_json(to_json(result)) : print_table({to_json(result)});
}

}  // namespace tonic
