#include <numbers>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "core/console.h"

namespace tonic {
namespace {

// As doubles, like the server's, so that the two are equal as JSON numbers too.
void print_logprobs(const Example& example, std::span<const float> logprobs) {
  Json::array_t values = {Json()};
  values.insert(values.end(), logprobs.begin(), logprobs.end());
  Json line = {{"ids", example.ids}, {"logprobs", std::move(values)}};
  if (example.has_prompt) line["trained"] = example.trained_flags();
  print_json(line);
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
    figures.reserve(results.size());
    for (const Json& result : results)
      figures.push_back(fmt::format("{:.{}f}", result[key].get<double>(), digits));
    print_line(fmt::format("{:<15}{}", name, fmt::join(figures, " against ")));
  }
}

void print_summaries(const Evaluation& result) {
  for (const std::string& summary : result.summaries) fmt::print(stderr, "Data: {}\n", summary);
}

void print_comparison(const ModelComparison& result, bool as_json) {
  print_summaries(result.model);
  Json ours = to_json(result.model);
  const Json theirs = to_json(result.reference);
  if (as_json) {
    ours.update({{"against", theirs}, {"kl", result.divergence}, {"top1_agreement", result.top1_agreement}});
    return print_json(ours);
  }
  print_table({ours, theirs});
  print_line(fmt::format("KL             {:.5f}\ntop-1 agreement {:.1f}%", result.divergence,
                         100 * result.top1_agreement));
}

}  // namespace

void run_eval(const EvalCommand& options) {
  const auto open = [&](const std::string& model) {
    return options.allow_preset ? ModelSource::open_or_preset(model, "") : ModelSource::open(model);
  };
  if (!options.against.empty())
    return print_comparison(compare(open(options.model), open(options.against), options), options.json);
  const Evaluation result =
      evaluate(open(options.model), options, options.logprobs ? print_logprobs : LogprobSink());
  print_summaries(result);
  if (!options.logprobs) options.json ? print_json(to_json(result)) : print_table({to_json(result)});
}

}  // namespace tonic
