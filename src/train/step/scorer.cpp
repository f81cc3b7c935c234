#include "train/step/scorer.h"

#include <numeric>

#include <fmt/core.h>

namespace tonic {

void append_by_excerpt(std::span<const TargetScore> found, std::span<const Excerpt> excerpts,
                       PerTarget<TargetScore>& scores) {
  for (const Excerpt& excerpt : excerpts) {
    scores.emplace_back(found.begin(), found.begin() + excerpt.trained());
    found = found.subspan(scores.back().size());
  }
}

Score total_score(const PerTarget<TargetScore>& scores) {
  Score total;
  for (const std::vector<TargetScore>& excerpt : scores) {
    for (const TargetScore& target : excerpt) total += {1, -target.score};
  }
  return total;
}

Scorer::Scorer(Pool& pool, const Model& model, int64_t rows, const LossHead& head,
               const PromptSharing& sharing)
    : backend_(model.backend()),
      batch_(pool, model, rows, head, sharing),
      executable_(backend_, scoring_program(model, batch_.inputs(), batch_.head())) {}

Score Scorer::score(std::span<const Excerpt> excerpts, std::vector<float>* logprobs) {
  Score total;
  while (!excerpts.empty()) {
    const std::span<const Excerpt> batch = batch_.first_batch(excerpts);
    total += score_batch(batch, logprobs);
    excerpts = excerpts.subspan(batch.size());
  }
  return total;
}

std::vector<TargetScore> Scorer::score_targets(std::span<const Excerpt> batch) {
  batch_.upload(batch);
  executable_.run();
  return batch_.download_scores();
}

Score Scorer::score_batch(std::span<const Excerpt> batch, std::vector<float>* logprobs) {
  Score score;
  int64_t rows = 0;
  for (const Excerpt& excerpt : batch) {
    rows += excerpt.size();
    score.targets += excerpt.trained();
  }
  batch_.upload(batch);
  executable_.run();
  std::vector<float> values(rows);
  backend_.download(batch_.head().logprobs.slice(0, rows), values.data());

  // A target that is not trained gives zero.
  score.nats = -std::accumulate(values.begin(), values.end(), 0.0);
  if (logprobs != nullptr) logprobs->insert(logprobs->end(), values.begin(), values.end());
  return score;
}

AllocatedScorer::AllocatedScorer(const Model& model, int64_t rows)
    : pool(model.backend()), scorer(pool, model, rows) {
  Executable& executable = scorer.executable();
  require_memory(model.backend(), pool.bytes() + executable.arena_bytes(),
                 fmt::format("scoring {} tokens at a time (see --seq-len)", rows));
  pool.allocate();
  arena = model.backend().allocate(executable.arena_bytes());
  executable.bind(arena.get());
}

}  // namespace tonic
