#include "train/objective/policy_update.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tonic {
namespace {

std::vector<double> advantages_of(std::span<const double> rewards, const Settings& settings) {
  constexpr double kSmallestDeviation = 1e-4;
  const double batch_deviation = mean_and_deviation(rewards).second;
  std::vector<double> advantages;
  for (size_t first = 0; first < rewards.size(); first += settings.group_size) {
    const std::span<const double> group = rewards.subspan(first, settings.group_size);
    const auto [mean, deviation] = mean_and_deviation(group);
    const double divisor =
        settings.scale_rewards == "none"
            ? 1
            : (settings.scale_rewards == "group" ? deviation : batch_deviation) + kSmallestDeviation;
    for (const double reward : group) advantages.push_back((reward - mean) / divisor);
  }
  return advantages;
}

// The largest distance between a token's log-probability as it was sampled and as it was trained.
double logprob_mismatch(const PerTarget<float>& sampled, const PerTarget<TargetScore>& trained) {
  double largest = 0;
  for (size_t reply = 0; reply < sampled.size(); ++reply) {
    for (size_t at = 0; at < sampled[reply].size(); ++at) {
      const double distance = std::abs(sampled[reply][at] - trained[reply][at].logprob);
      if (std::isnan(distance) || distance > largest) largest = distance;
    }
  }
  return largest;
}

PerTarget<float> scores_in(const PerTarget<TargetScore>& found) {
  PerTarget<float> scores;
  for (const std::vector<TargetScore>& targets : found)
    std::ranges::transform(targets, std::back_inserter(scores.emplace_back()), &TargetScore::score);
  return scores;
}

// The replies that have a gradient, and the loss on them as a function of their log-probabilities.
class PolicyLoss {
 public:
  struct Value {
    double loss = 0;
    PerTarget<float> weights;  // Minus the loss's derivative by each log-probability.
    double kl = 0;             // These two are means over the step's tokens.
    double clipped = 0;
  };

  PolicyLoss(const Settings& settings, std::span<const Rollout> rollouts, std::span<const double> rewards)
      : settings_(settings), replies_(std::ssize(rollouts)) {
    const std::vector<double> advantages = advantages_of(rewards, settings);
    for (size_t index = 0; index < rollouts.size(); ++index) {
      const Rollout& rollout = rollouts[index];
      if (rollout.is_truncated && settings.mask_truncated_completions == "true") continue;
      tokens_ += std::ssize(rollout.logprobs);
      if (advantages[index] == 0 && settings.beta == 0) continue;  // It counts only in the divisor.
      excerpts.push_back(rollout.excerpt());
      sampled.push_back(rollout.logprobs);
      advantages_.push_back(advantages[index]);
    }
  }

  // `old` are the log-probabilities before the step's first update. `reference` is empty if beta is zero.
  Value at(const PerTarget<float>& now, const PerTarget<float>& old,
           const PerTarget<float>& reference) const {
    Value value;
    for (size_t reply = 0; reply < now.size(); ++reply) {
      const int64_t length = std::ssize(now[reply]);
      const auto log_ratio = [&](int64_t at) { return double{now[reply][at]} - old[reply][at]; };
      double mean_log_ratio = 0;
      for (int64_t at = 0; at < length; ++at) mean_log_ratio += log_ratio(at) / length;

      std::vector<float>& weights = value.weights.emplace_back();
      for (int64_t at = 0; at < length; ++at) {
        const double ratio =
            std::exp(settings_.importance_sampling_level == "token" ? log_ratio(at) : mean_log_ratio);
        Term term = surrogate(advantages_[reply], ratio, now[reply][at]);
        if (!reference.empty()) {
          // An estimate of the KL divergence that is never negative, and stays unbiased as the policy moves.
          const double gap = double{reference[reply][at]} - now[reply][at];
          const double kl = std::exp(log_ratio(at)) * (std::expm1(gap) - gap);
          term.loss += settings_.beta * kl;
          term.weight += settings_.beta * std::exp(log_ratio(at)) * gap;
          value.kl += kl / tokens_;
        }
        value.loss += term.loss / divisor(length);
        value.clipped += term.is_clipped ? 1.0 / tokens_ : 0;
        weights.push_back(static_cast<float>(term.weight / divisor(length)));
      }
    }
    return value;
  }

  std::vector<Excerpt> excerpts;
  PerTarget<float> sampled;

 private:
  struct Term {
    double loss;
    double weight;
    bool is_clipped;
  };

  // PPO's clipping takes the gradient away once a ratio has moved far enough. CISPO's only caps its weight.
  Term surrogate(double advantage, double ratio, double logprob) const {
    if (settings_.loss_type == "cispo") {
      const double capped = std::min(ratio, settings_.epsilon_high);
      return {-capped * advantage * logprob, capped * advantage, capped < ratio};
    }
    const double bounded = std::clamp(ratio, 1 - settings_.epsilon, 1 + settings_.epsilon_high);
    if (bounded * advantage < ratio * advantage) return {-bounded * advantage, 0, true};
    return {-ratio * advantage, ratio * advantage, false};
  }

  // Of the losses of a reply's tokens.
  double divisor(int64_t length) const {
    if (settings_.loss_type == "grpo") return static_cast<double>(replies_ * length);
    return static_cast<double>(settings_.loss_type == "dr_grpo" ? replies_ * settings_.max_tokens : tokens_);
  }

  const Settings& settings_;
  int64_t replies_;
  int64_t tokens_ = 0;
  std::vector<double> advantages_;
};

}  // namespace

std::pair<double, double> mean_and_deviation(std::span<const double> values) {
  if (std::ranges::count(values, values.front()) == std::ssize(values)) return {values.front(), 0};
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return {mean, std::sqrt(squares / static_cast<double>(values.size() - 1))};
}

PromptSharing sharing_for_replies(const Settings& settings, double prompt_tokens) {
  if (settings.objective != "grpo") return {};
  return PromptSharing::of(settings.group_size, prompt_tokens, static_cast<double>(settings.max_tokens));
}

void reinforce(DataParallel& replicas, const Settings& settings, std::span<const Rollout> rollouts,
               std::span<const double> rewards, int64_t earlier_updates, StepRecord& record) {
  const PolicyLoss policy(settings, rollouts, rewards);
  const auto score = [&] { return scores_in(replicas.score_targets(policy.excerpts)); };
  const PerTarget<float> reference =
      settings.beta > 0 ? scores_in(replicas.score_reference(policy.excerpts)) : PerTarget<float>();
  // The engine's log-probabilities are the trainer's own, but they come before any temperature.
  const PerTarget<float> old = settings.temperature == 1 ? policy.sampled : score();

  const int64_t iterations = settings.num_iterations;
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    const PolicyLoss::Value value = policy.at(iteration == 0 ? old : score(), old, reference);
    const PerTarget<TargetScore> trained = replicas.accumulate(policy.excerpts, value.weights);
    const AdamControls controls =
        adam_controls(settings, record.step, earlier_updates * iterations + iteration + 1);
    record.grad_norm += replicas.update(controls) / static_cast<double>(iterations);
    record.loss += value.loss / iterations;
    if (iteration == 0) record.measures["logprob_mismatch"] = logprob_mismatch(policy.sampled, trained);
    if (settings.beta > 0) record.measures["kl"] += value.kl / iterations;
    if (iterations > 1) record.measures["clipped"] += value.clipped / iterations;
  }
}

void distill(DataParallel& replicas, const Settings& settings, std::span<const Rollout> rollouts,
             int64_t earlier_updates, StepRecord& record) {
  std::vector<Excerpt> excerpts;
  PerTarget<float> sampled;
  int64_t tokens = 0;
  for (const Rollout& rollout : rollouts) {
    excerpts.push_back(rollout.excerpt());
    tokens += std::ssize(sampled.emplace_back(rollout.logprobs));
  }
  PerTarget<float> weights = sampled;
  for (std::vector<float>& reply : weights) std::ranges::fill(reply, 1 / static_cast<float>(tokens));

  const PerTarget<TargetScore> trained = replicas.accumulate(excerpts, weights);
  record.grad_norm = replicas.update(adam_controls(settings, record.step, earlier_updates + 1));
  record.loss = total_score(trained).loss();
  record.measures["logprob_mismatch"] = logprob_mismatch(sampled, trained);
}

std::vector<Rollout> cut_for_blocks(std::span<const Rollout> rollouts, int64_t block, int64_t offset) {
  std::vector<Rollout> cut(rollouts.begin(), rollouts.end());
  for (Rollout& rollout : cut) {
    const int64_t length = std::ssize(rollout.logprobs);
    const std::span<int32_t> targets = std::span(rollout.targets).last(length);
    const int64_t skipped = std::min(offset, length);
    std::ranges::fill(targets.first(skipped), kNoTarget);
    if (round_up(length - skipped, block) > rollout.excerpt().size())
      std::ranges::fill(targets.last((length - skipped) % block), kNoTarget);
  }
  return cut;
}

// A draft counts only if those before it are accepted, so the later ones of a block weigh less.
void teach_drafter(DataParallel& replicas, const Settings& settings, std::span<const Rollout> rollouts,
                   int64_t earlier_updates, StepRecord& record) {
  constexpr float kDecayLength = 4;
  const int64_t block = settings.draft_tokens;
  const int64_t iterations = settings.num_iterations;
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    const int64_t update = earlier_updates * iterations + iteration;
    const std::vector<Rollout> cut = cut_for_blocks(rollouts, block, update % block);
    std::vector<Excerpt> excerpts;
    PerTarget<float> weights;
    float total = 0;
    for (const Rollout& rollout : cut) {
      std::vector<float>& own = weights.emplace_back(excerpts.emplace_back(rollout.excerpt()).trained());
      for (int64_t at = 0; at < std::ssize(own); ++at)
        total += own[at] = std::exp(-static_cast<float>(at % block) / kDecayLength);
    }
    for (std::vector<float>& own : weights) {
      for (float& weight : own) weight /= total;
    }
    const Score score = total_score(replicas.accumulate(excerpts, weights));
    if (iteration == 0 && score.targets > 0) record.loss = score.loss();
    record.grad_norm +=
        replicas.update(adam_controls(settings, record.step, update + 1)) / static_cast<double>(iterations);
  }
}

}  // namespace tonic
