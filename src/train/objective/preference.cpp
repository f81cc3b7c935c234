#include "train/objective/preference.h"

#include <cmath>

#include <nlohmann/json.hpp>

#include "train/objective/next_token.h"
#include "train/run/samples.h"

namespace tonic {
namespace {

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

void add_sides(const Preference& pair, std::vector<Excerpt>& sides) {
  sides.insert(sides.end(), {pair.chosen.trained(), pair.rejected.trained()});
}

// Returns the pairs' mean loss.
double summarize_margins(std::span<const double> margins, Measures& measures) {
  double loss = 0;
  for (const double margin : margins) {
    loss += softplus(-margin);
    measures["margin"] += margin;
    measures["accuracy"] += margin > 0 ? 1 : 0;
  }
  for (auto& [_, sum] : measures) sum /= static_cast<double>(margins.size());
  return loss / static_cast<double>(margins.size());
}

class DirectPreference final : public Objective {
 public:
  DirectPreference(TrainingJob& job, DataParallel& replicas)
      : Objective(job, replicas), pairs_(job.data, tokenizer(), stream_options(settled_length())) {
    data_ = outline_of(pairs_, settings_, 1);
    data_.sequences_per_row = 2;
    data_.longest_sequence = pairs_.longest();
    for (const Preference& pair : pairs_.held_out()) add_sides(pair, held_out_);
    const double prompt =
        pairs_.mean_of([](const Preference& pair) { return std::ssize(pair.chosen.trained().prompt()); });
    job.sharing = PromptSharing::of(2, prompt, pairs_.mean_of(&Preference::length) - prompt);
  }

  void seek(const Json& position) override { pairs_.seek(position); }

  void prepare() override {
    samples_.emplace(job_, replicas_, data_.has_chats);
    for (const Preference& pair : data_.has_held_out ? pairs_.held_out() : pairs_.trained())
      samples_->offer(Row{pair.chosen.trained()});
  }

  int64_t take_step(StepRecord& record, int64_t earlier_updates) override {
    std::vector<Excerpt> sides;
    int64_t tokens = 0;
    for (int64_t row = 0; row < settings_.batch_size; ++row) {
      const Preference& pair = pairs_.next();
      add_sides(pair, sides);
      const int64_t own = pair.chosen.whole().size() + pair.rejected.whole().size();
      pairs_.count_tokens(pair, own);
      tokens += own;
    }
    const std::vector<double> margins = margins_of(sides, replicas_.score_reference(sides));

    // The loss falls at this rate as any of the chosen tokens' log-probabilities rises.
    PerTarget<float> weights;
    for (const double margin : margins) {
      const auto weight = static_cast<float>(settings_.beta / (1 + std::exp(margin)) / settings_.batch_size);
      for (const float signed_weight : {weight, -weight})
        weights.emplace_back(sides[weights.size()].trained(), signed_weight);
    }
    replicas_.accumulate(sides, weights);
    record.grad_norm = replicas_.update(adam_controls(settings_, record.step, earlier_updates + 1));
    record.loss = summarize_margins(margins, record.measures);
    record.source_tokens = source_tokens();
    return tokens;
  }

  std::string position() const override { return pairs_.position().dump(); }

  void evaluate(StepRecord& record, Progress& progress) override {
    if (data_.has_held_out) {
      if (held_out_reference_.empty()) held_out_reference_ = replicas_.score_reference(held_out_);
      record.held_out_loss =
          summarize_margins(margins_of(held_out_, held_out_reference_), record.held_out_measures);
      progress.note(fmt::format("step {}: held-out loss {:.3f}, accuracy {:.3f}", record.step,
                                *record.held_out_loss, record.held_out_measures["accuracy"]));
    }
    samples_->draw(record, progress);
  }

 private:
  int64_t settled_length() {
    if (settings_.seq_len == Settings::kAutomatic)
      settings_.seq_len = replicas_.fitting_length(kFineTuningRow, 0);
    return settings_.seq_len;
  }

  // For each pair, the chosen side's implicit reward less the rejected side's.
  std::vector<double> margins_of(std::span<const Excerpt> sides, const PerTarget<TargetScore>& reference) {
    const PerTarget<TargetScore> policy = replicas_.score_targets(sides);
    const auto reward = [&](size_t side) {
      double gain = 0;
      for (size_t at = 0; at < policy[side].size(); ++at)
        gain += policy[side][at].score - reference[side][at].score;
      return settings_.beta * gain;
    };
    std::vector<double> margins;
    for (size_t side = 0; side < sides.size(); side += 2) margins.push_back(reward(side) - reward(side + 1));
    return margins;
  }

  ExampleSet<Preference> pairs_;
  std::vector<Excerpt> held_out_;
  PerTarget<TargetScore> held_out_reference_;  // From the first evaluation on.
  std::optional<Samples> samples_;
};

}  // namespace

std::unique_ptr<Objective> preference_objective(TrainingJob& job, DataParallel& replicas) {
  return std::make_unique<DirectPreference>(job, replicas);
}

}  // namespace tonic
