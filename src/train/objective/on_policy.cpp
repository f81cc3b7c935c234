#include "train/objective/on_policy.h"

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "train/objective/policy_update.h"
#include "train/run/samples.h"

namespace tonic {
namespace {

class OnPolicy final : public Objective {
 public:
  OnPolicy(TrainingJob& job, DataParallel& replicas)
      : Objective(job, replicas),
        group_size_(is_grpo() ? settings_.group_size : 1),
        questions_(job.data, tokenizer(),
                   stream_options(settings_.seq_len == Settings::kAutomatic ? job.usual_context()
                                                                            : settings_.seq_len)),
        rewards_(job.rewards, settings_) {
    constexpr int64_t kUsualReplies = 64;
    if (settings_.batch_size == Settings::kAutomatic)
      settings_.batch_size = round_up(kUsualReplies, group_size_);
    require(settings_.batch_size % group_size_ == 0,
            "--batch-size counts replies, so {} must be a multiple of --group-size, which is {}",
            settings_.batch_size, group_size_);
    data_ = outline_of(questions_, settings_, group_size_);
    data_.longest_sequence = questions_.longest() + settings_.max_tokens;
    if (settings_.seq_len == Settings::kAutomatic)
      settings_.seq_len = std::min(job.usual_context(), round_up(data_.longest_sequence, Tile::kRows));
    for (const auto questions : {questions_.trained(), questions_.held_out()})
      rewards_.require_answers(questions);
    job.sharing = sharing_for_replies(settings_, questions_.mean_of(&Question::length));
  }

  void seek(const Json& position) override { questions_.seek(position); }

  void prepare() override { samples_.emplace(job_, replicas_, data_.has_chats); }

  int64_t take_step(StepRecord& record, int64_t earlier_updates) override {
    std::vector<const Question*> asked;
    while (std::ssize(asked) < settings_.batch_size)
      asked.insert(asked.end(), group_size_, &questions_.next());
    latest_ = reply_to(asked, record.step, settings_.temperature);
    if (is_grpo()) {
      reinforce(replicas_, settings_, latest_.rollouts, latest_.rewards, earlier_updates, record);
    } else if (is_draft()) {
      teach_drafter(replicas_, settings_, latest_.rollouts, earlier_updates, record);
    } else {
      distill(replicas_, settings_, latest_.rollouts, earlier_updates, record);
    }
    record.measures.merge(measures_of(latest_));

    int64_t tokens = 0;
    for (size_t index = 0; index < asked.size(); ++index) {
      questions_.count_tokens(*asked[index], latest_.rollouts[index].excerpt().size());
      tokens += latest_.rollouts[index].excerpt().size();
    }
    record.source_tokens = source_tokens();
    return tokens;
  }

  std::string position() const override { return questions_.position().dump(); }

  // A reward is taken on the likeliest reply, and a divergence on replies that are drawn as in training.
  void evaluate(StepRecord& record, Progress& progress) override {
    if (!data_.has_held_out) return show(latest_, record, progress);
    std::vector<const Question*> asked;
    for (const Question& question : questions_.held_out()) asked.push_back(&question);
    const Replies replies = reply_to(asked, /*step=*/0, is_grpo() ? 0 : settings_.temperature);
    record.held_out_measures = measures_of(replies);
    if (!is_grpo()) {
      std::vector<Excerpt> excerpts;
      const std::vector<Rollout> scored =
          is_draft() ? cut_for_blocks(replies.rollouts, settings_.draft_tokens, 0) : replies.rollouts;
      std::ranges::transform(scored, std::back_inserter(excerpts), &Rollout::excerpt);
      record.held_out_loss = replicas_.score(excerpts).loss();
      progress.note(fmt::format("step {}: held-out loss {:.3f}", record.step, *record.held_out_loss));
    }
    if (!rewards_.empty())
      progress.note(
          fmt::format("step {}: held-out reward {:.3f}", record.step, record.held_out_measures["reward"]));
    show(replies, record, progress);
  }

 private:
  struct Replies {
    std::vector<const Question*> questions;
    std::vector<Rollout> rollouts;
    std::vector<double> rewards;  // Empty if the run has none.
  };

  bool is_grpo() const { return settings_.objective == "grpo"; }
  bool is_draft() const { return settings_.objective == "draft"; }

  // The draws follow from the seed, the step and the reply's place in it, so a resumed run repeats them.
  Replies reply_to(const std::vector<const Question*>& asked, int64_t step, double temperature) {
    const Random random = Random(~static_cast<uint64_t>(settings_.seed)).fork(step);
    std::vector<Request> requests;
    requests.reserve(asked.size());
    for (const Question* question : asked) {
      requests.push_back(
          {.prompt = question->ids,
           .max_tokens = std::min(settings_.max_tokens, settings_.seq_len - question->length()),
           .sampling = {.seed = random.bits(requests.size()),
                        .temperature = static_cast<float>(temperature),
                        .top_p = static_cast<float>(settings_.top_p),
                        .top_k = static_cast<int32_t>(settings_.top_k)},
           .stop_tokens = job_.model.eos_ids});
    }
    Replies replies{asked, replicas_.sample(requests, [&](int64_t index, const Rollout& rollout) {
                      rewards_.submit(index, {*asked[index], rollout.reply(), rollout.text(tokenizer())});
                    })};
    try {
      replies.rewards = rewards_.collect();
    } catch (const Error& error) {
      throw Setback(error.what());
    }
    return replies;
  }

  static Measures measures_of(const Replies& replies) {
    Measures measures;
    for (const Rollout& rollout : replies.rollouts) {
      measures["reply_tokens"] += static_cast<double>(rollout.reply().size());
      measures["truncated"] += rollout.is_truncated ? 1 : 0;
    }
    for (auto& [_, sum] : measures) sum /= static_cast<double>(replies.rollouts.size());
    if (!replies.rewards.empty())
      std::tie(measures["reward"], measures["reward_std"]) = mean_and_deviation(replies.rewards);
    return measures;
  }

  // The first reply to each of the first few questions, unless the user has given a prompt.
  void show(const Replies& replies, StepRecord& record, Progress& progress) {
    if (samples_->has_prompts()) return samples_->draw(record, progress);
    if (settings_.sample_tokens == 0 || replies.rollouts.empty()) return;
    for (size_t index = 0; index < replies.rollouts.size() && record.samples.size() < Samples::kMost;
         ++index) {
      const Question& question = *replies.questions[index];
      if (index > 0 && &question == replies.questions[index - 1]) continue;
      record.samples.push_back({tokenizer().decode(question.ids), replies.rollouts[index].text(tokenizer())});
      if (!replies.rewards.empty()) record.samples.back().reward = replies.rewards[index];
    }
    Samples::note_first(record, progress);
  }

  int64_t group_size_;
  ExampleSet<Question> questions_;
  Rewards rewards_;
  std::optional<Samples> samples_;
  Replies latest_;  // The last step's.
};

}  // namespace

std::unique_ptr<Objective> on_policy_objective(TrainingJob& job, DataParallel& replicas) {
  return std::make_unique<OnPolicy>(job, replicas);
}

}  // namespace tonic
