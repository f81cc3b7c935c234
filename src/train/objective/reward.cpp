#include "train/objective/reward.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <nlohmann/json.hpp>

#include "train/objective/built_in_rewards.h"
#include "train/objective/reward_command.h"

namespace tonic {
namespace {

class FunctionReward final : public Reward {
 public:
  explicit FunctionReward(RewardFunction function) : function_(std::move(function)) {}

  void submit(const Submission& submission) override { lines_.push_back(submission.json()); }

  std::vector<double> collect() override {
    const std::vector<std::string> lines = std::exchange(lines_, {});
    std::vector<double> values = function_(lines);
    require(values.size() == lines.size(), "a reward function gave {} values for {} replies", values.size(),
            lines.size());
    for (const double value : values) require(std::isfinite(value), "a reward function gave {}", value);
    return values;
  }

 private:
  RewardFunction function_;
  std::vector<std::string> lines_;
};

std::vector<double> reward_weights(std::string_view text, size_t rewards) {
  std::vector<double> weights(text.empty() ? rewards : 0, 1.0);
  for (const auto word : std::views::split(text, ',')) {
    const std::optional<double> weight = parse_finite({word.begin(), word.end()});
    require(weight.has_value(), R"(--reward-weights must be numbers with commas between, but is "{}")", text);
    weights.push_back(*weight);
  }
  require(weights.size() == rewards, "--reward-weights has {} weights for {} rewards", weights.size(),
          rewards);
  return weights;
}

}  // namespace

std::string Submission::json() const {
  Json fields = parse_json(question.fields, "the record");
  fields["completion"] =
      question.is_chat ? Json::array({{{"role", "assistant"}, {"content", text}}}) : Json(text);
  fields["completion_ids"] = std::vector(ids.begin(), ids.end());
  // In ASCII, so that no reader's locale or idea of a line break can get in the way.
  return fields.dump(-1, ' ', /*ensure_ascii=*/true);
}

std::vector<std::string> RewardSpecs::public_names() const {
  std::vector<std::string> names;
  std::ranges::transform(built_in, std::back_inserter(names), public_reward_name);
  names.insert(names.end(), commands.size(), "command");
  names.insert(names.end(), functions.size(), "function");
  return names;
}

Rewards::Rewards(const RewardSpecs& specs, const Settings& settings)
    : weights_(reward_weights(settings.reward_weights, specs.size())) {
  for (const std::string& spec : specs.built_in) parts_.push_back(built_in_reward(spec, settings.max_tokens));
  for (const std::string& command : specs.commands)
    parts_.push_back(start_reward_command(command, settings.reward_timeout));
  for (const RewardFunction& function : specs.functions)
    parts_.push_back(std::make_unique<FunctionReward>(function));
}

void Rewards::require_answers(std::span<const Question> questions) const {
  if (std::ranges::none_of(parts_, &Reward::needs_answer)) return;
  for (const Question& question : questions) {
    require(
        question.answer.has_value(),
        R"(--reward compares each reply with its record's "answer", but {:.200} has none; name the field with --columns answer=FIELD)",
        parse_json(question.fields, "the record").dump(-1, ' ', /*ensure_ascii=*/true));
  }
}

void Rewards::submit(int64_t index, const Submission& submission) {
  if (!empty()) submitted_.push_back(index);
  for (const std::unique_ptr<Reward>& part : parts_) part->submit(submission);
}

std::vector<double> Rewards::collect() {
  const std::vector<int64_t> order = std::exchange(submitted_, {});
  std::vector<double> sums(order.size());
  for (size_t part = 0; part < parts_.size(); ++part) {
    const std::vector<double> values = parts_[part]->collect();
    for (size_t at = 0; at < order.size(); ++at) sums[order[at]] += weights_[part] * values[at];
  }
  return sums;
}

}  // namespace tonic
