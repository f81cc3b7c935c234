#include "train/objective/objective.h"

#include "train/objective/next_token.h"
#include "train/objective/on_policy.h"
#include "train/objective/preference.h"

namespace tonic {

std::unique_ptr<Objective> Objective::open(TrainingJob& job, DataParallel& replicas) {
  if (job.settings.samples_replies()) return on_policy_objective(job, replicas);
  if (job.settings.objective == "dpo") return preference_objective(job, replicas);
  return next_token_objective(job, replicas);
}

StreamOptions Objective::stream_options(int64_t seq_len) const {
  return {.vocabulary = job_.model.spec.vocabulary,
          .seq_len = seq_len,
          .seed = static_cast<uint64_t>(settings_.seed),
          .held_out_share = settings_.held_out};
}

const Tokenizer& Objective::tokenizer() const {
  require(job_.tokenizer.has_value(), "--objective {} needs a model with a tokenizer", settings_.objective);
  return *job_.tokenizer;
}

std::vector<int64_t> Objective::source_tokens() const {
  std::vector<int64_t> tokens;
  for (const SourceInfo& source : data_.sources) tokens.push_back(source.tokens_served);
  return tokens;
}

}  // namespace tonic
