#include "train/scorer.h"

#include <numeric>

#include "core/error.h"

namespace tonic {

Scorer::Scorer(Pool& pool, const Model& model, int64_t rows)
    : backend_(model.backend()),
      batch_(pool, model, rows),
      executable_(backend_, scoring_program(model, batch_.inputs(), batch_.head())) {}

Score Scorer::score(std::span<const Excerpt> excerpts, std::vector<float>* logprobs) {
  Score score;
  std::vector<float> values;
  while (!excerpts.empty()) {
    size_t count = 0;
    int64_t rows = 0;
    for (; count < excerpts.size() && rows + excerpts[count].size() <= batch_.rows(); ++count) {
      rows += excerpts[count].size();
      score.targets += excerpts[count].trained();
    }
    require(count > 0, "cannot score {} tokens in a batch of {}", excerpts[0].size(), batch_.rows());
    batch_.upload(excerpts.first(count));
    executable_.run();
    values.resize(rows);
    backend_.download(batch_.head().logprobs.slice(0, rows), values.data());

    // A target that is not trained gives zero.
    score.nats -= std::accumulate(values.begin(), values.end(), 0.0);
    if (logprobs != nullptr) logprobs->insert(logprobs->end(), values.begin(), values.end());
    excerpts = excerpts.subspan(count);
  }
  return score;
}

}  // namespace tonic
