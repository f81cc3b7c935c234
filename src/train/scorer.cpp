#include "train/scorer.h"

#include <numeric>

#include "core/error.h"

namespace tonic {

Scorer::Scorer(Pool& pool, const Model& model, int64_t window, int64_t rows)
    : backend_(model.backend()),
      window_(window),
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

Score Scorer::score(std::span<const Document> documents, const Visit& visit) {
  Score score;
  std::vector<Excerpt> waiting;
  int64_t waiting_targets = 0;
  std::vector<float> logprobs;  // From the start of documents[visited].
  size_t visited = 0;

  const auto flush = [&] {
    append_logprobs(waiting, waiting_targets, logprobs);
    waiting.clear();
    waiting_targets = 0;

    std::span<const float> left = logprobs;
    for (; visited < documents.size() && documents[visited].size() - 1 <= left.size(); ++visited) {
      const std::span<const float> own = left.first(documents[visited].size() - 1);
      score.targets += std::ssize(own);
      score.nats -= std::accumulate(own.begin(), own.end(), 0.0);
      if (visit) visit(documents[visited], own);
      left = left.subspan(own.size());
    }
    logprobs.erase(logprobs.begin(), logprobs.end() - std::ssize(left));
  };

  for (const Document& document : documents) {
    for (const Excerpt& excerpt : cut_into_excerpts(document, window_)) {
      if (waiting_targets + std::ssize(excerpt.targets) > batch_.rows()) flush();
      waiting.push_back(excerpt);
      waiting_targets += std::ssize(excerpt.targets);
    }
  }
  flush();
  return score;
}

void Scorer::append_logprobs(std::span<const Excerpt> excerpts, int64_t targets,
                             std::vector<float>& logprobs) {
  if (targets == 0) return;
  batch_.upload(excerpts);
  executable_.run();
  logprobs.resize(logprobs.size() + targets);
  backend_.download(batch_.head().logprobs.slice(0, targets), &*(logprobs.end() - targets));
}

}  // namespace tonic
