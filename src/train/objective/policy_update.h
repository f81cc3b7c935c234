#pragma once

// Learning from the model's own replies. Each way of it takes the step that the record names, and fills in
// its loss, its gradient norm and their measures.

#include <span>
#include <vector>

#include "train/report/step_record.h"
#include "train/run/data_parallel.h"

namespace tonic {

// The mean, and the standard deviation over one fewer than their number. Equal values give exactly themselves
// and zero.
std::pair<double, double> mean_and_deviation(std::span<const double> values);

// For prompts of that mean length.
PromptSharing sharing_for_replies(const Settings& settings, double prompt_tokens);

// GRPO. The replies come in groups of settings.group_size, and each is made likelier as far as its reward is
// above its group's mean.
void reinforce(DataParallel& replicas, const Settings& settings, std::span<const Rollout> rollouts,
               std::span<const double> rewards, int64_t earlier_updates, StepRecord& record);

// Brings the model's distribution closer to its teacher's, at every token of the replies.
void distill(DataParallel& replicas, const Settings& settings, std::span<const Rollout> rollouts,
             int64_t earlier_updates, StepRecord& record);

// Teaches a drafter its target's distributions along the target's replies. Each of the step's updates cuts
// them into blocks at other places.
void teach_drafter(DataParallel& replicas, const Settings& settings, std::span<const Rollout> rollouts,
                   int64_t earlier_updates, StepRecord& record);

// The replies, with no targets before the `offset`-th, and no more blocks than their tokens have room for.
std::vector<Rollout> cut_for_blocks(std::span<const Rollout> rollouts, int64_t block, int64_t offset);

}  // namespace tonic
