#include "bench/masks.h"

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

#include "bench/timing.h"
#include "core/console.h"
#include "core/error.h"
#include "grammar/matcher.h"
#include "runtime/model_source.h"

namespace tonic {

// Each round starts from the schema, as a request does.
void run_mask_bench(const MaskBenchOptions& options) {
  constexpr int kRounds = 20;
  const Json schema = read_json(options.json_schema);
  require(schema.contains("examples") && !schema.at("examples").empty(), "{} has no 'examples' to follow",
          options.json_schema);
  const ModelSource source = ModelSource::open(options.model);
  const Tokenizer tokenizer = source.tokenizer();
  std::shared_ptr<const Vocabulary> vocabulary;
  const double indexing =
      1e6 * seconds_for([&] { vocabulary = Vocabulary::of(tokenizer, source.spec().vocabulary); });

  double compiling = 0;
  std::vector<double> masks;
  for (int round = 0; round < kRounds; ++round) {
    std::shared_ptr<const Grammar> grammar;
    compiling += 1e6 * seconds_for([&] { grammar = grammar_of_schema(vocabulary, schema); });
    for (const Json& example : schema.at("examples")) {
      Matcher matcher(grammar, {});
      for (const int32_t token : tokenizer.encode_plain(example.dump(), false)) {
        masks.push_back(1e6 * seconds_for([&] {
                          require(matcher.accept(token),
                                  "an example has '{}' where the grammar does not allow it",
                                  tokenizer.token_bytes(token));
                        }));
      }
    }
  }
  std::ranges::sort(masks);

  const double mean = std::reduce(masks.begin(), masks.end()) / masks.size();
  const double median = masks[masks.size() / 2];
  const double p99 = masks[masks.size() * 99 / 100];
  if (options.json) {
    print_json({{"bench", "masks"},
                {"model", source.name()},
                {"vocabulary_ms", rounded(indexing / 1e3)},
                {"schema_ms", rounded(compiling / kRounds / 1e3)},
                {"mean_us", rounded(mean)},
                {"median_us", rounded(median)},
                {"p99_us", rounded(p99)}});
  } else {
    print_line(fmt::format(
        "masks over {} tokens: {:.1f} ms for the vocabulary, {:.2f} ms for the schema, then {:.1f} us a "
        "token (median {:.1f}, 99th percentile {:.1f})",
        vocabulary->size(), indexing / 1e3, compiling / kRounds / 1e3, mean, median, p99));
  }
}

}  // namespace tonic
