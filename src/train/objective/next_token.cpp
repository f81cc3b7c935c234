#include "train/objective/next_token.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "train/run/samples.h"

namespace tonic {
namespace {

class NextToken final : public Objective {
 public:
  NextToken(TrainingJob& job, DataParallel& replicas)
      : Objective(job, replicas),
        stream_(job.data, job.tokenizer ? &*job.tokenizer : nullptr, packing_options()) {
    if (std::exchange(settings_.seq_len, stream_.seq_len()) == Settings::kAutomatic) {
      // Longer rows make a step no larger.
      settings_.largest_batch = std::clamp<int64_t>(
          settings_.largest_batch * kFineTuningRow / settings_.seq_len, 1, settings_.largest_batch);
    }
    const auto holds_out = [](const SourceInfo& source) { return !source.held_out.empty(); };
    data_ = {
        .fingerprint = stream_.fingerprint(),
        .sources = stream_.sources(),
        .eval_sources = stream_.eval_sources(),
        .has_chats = stream_.has_chats(),
        .has_held_out = std::ranges::any_of(stream_.sources(), holds_out) || !stream_.eval_sources().empty(),
        .rows_per_epoch = stream_.rows_per_epoch(),
        .rows_in_epochs = stream_.rows_in(settings_.epochs),
        .longest_sequence = stream_.most_row_tokens(),
        .memory = stream_.first_windows(),
        .unigram_entropy = stream_.unigram_entropy()};
  }

  void seek(const Json& position) override { stream_.seek(position); }

  void prepare() override {
    samples_.emplace(job_, replicas_, data_.has_chats);
    for (const SourceInfo& source : data_.eval_sources.empty() ? data_.sources : data_.eval_sources)
      samples_->offer(source.held_out);
  }

  void start() override {
    stage_next();
    for (const Row& row : staged_.rows.rows) {
      if (!samples_->has_prompts()) samples_->offer(row);
    }
  }

  int64_t take_step(StepRecord& record, int64_t earlier_updates) override {
    if (data_error_) throw Setback(*data_error_);
    replicas_.launch(adam_controls(settings_, record.step, earlier_updates + 1));
    const StepData data = std::move(staged_);
    try {
      if (record.step < settings_.steps) stage_next();
    } catch (const Error& error) {
      data_error_ = error.what();  // The step that is under way is still good.
    }
    const StepResult result = replicas_.collect();
    position_ = data.position;
    record.loss = result.loss;
    record.grad_norm = result.gradient_norm;
    record.source_tokens = data.source_tokens;
    record.data_wait_s = data.wait.count();
    return data.tokens;
  }

  std::string position() const override { return position_; }

  void evaluate(StepRecord& record, Progress& progress) override {
    score_held_out(record, progress);
    samples_->draw(record, progress);
  }

 private:
  // A step's rows, and the stream as it stood after them. The stream itself runs a step ahead.
  struct StepData {
    OwnedRows rows;
    std::string position;
    std::vector<int64_t> source_tokens;
    int64_t tokens = 0;
    Seconds wait{};
  };

  // Enough is held out to read the loss to a few hundredths, and little beside the cost of training. In
  // fine-tuning the batch size may follow from the data, so it has no say.
  StreamOptions packing_options() const {
    StreamOptions options = stream_options(settings_.seq_len);
    options.held_out_targets = 16384;
    options.held_out_rows = 4 * (job_.base != nullptr ? 1 : settings_.batch_size);
    if (settings_.seq_len == Settings::kAutomatic) {
      options.seq_len = job_.usual_context();
      options.choose_seq_len = std::bind_front(&NextToken::length_for, this);
    }
    return options;
  }

  // A sample of the data may have missed its longest chat, so there is room to spare.
  int64_t length_for(const FirstWindows& data) const {
    const int64_t longest = std::max(data.longest_prompted, kFineTuningRow);
    return replicas_.fitting_length(
        data.are_whole ? round_up(longest, 256) : static_cast<int64_t>(std::bit_ceil<uint64_t>(longest)),
        data.stream_bytes);
  }

  void stage_next() {
    const auto start = std::chrono::steady_clock::now();
    staged_ = {stream_.next(settings_.batch_size)};
    staged_.wait = std::chrono::steady_clock::now() - start;
    staged_.position = stream_.position().dump();
    staged_.source_tokens = source_tokens();
    for (const Row& row : staged_.rows.rows) {
      for (const Excerpt& excerpt : row) staged_.tokens += excerpt.size();
    }
    replicas_.stage(staged_.rows.rows);
  }

  // Sources count as they do in training, however much each holds out. Those of --eval-data count by their
  // tokens.
  void score_held_out(StepRecord& record, Progress& progress) {
    std::vector<double> losses;
    double sum = 0;
    double weight = 0;
    for (const SourceInfo& source : data_.sources) {
      losses.push_back(source.held_out.empty() ? NAN : replicas_.score(source.held_out).loss());
      if (source.held_out.empty()) continue;
      sum += source.weight * losses.back();
      weight += source.weight;
    }
    for (const SourceInfo& source : data_.eval_sources) {
      const Score score = replicas_.score(source.held_out);
      sum += score.nats;
      weight += static_cast<double>(score.targets);
    }
    if (weight == 0) return;
    record.held_out_loss = sum / weight;
    record.source_losses = losses;
    progress.note(fmt::format("step {}: held-out loss {:.3f}{}", record.step, sum / weight,
                              losses.size() > 1 && data_.eval_sources.empty()
                                  ? fmt::format(" ({:.3f})", fmt::join(losses, ", "))
                                  : ""));
  }

  TokenStream stream_;
  std::optional<Samples> samples_;
  StepData staged_;
  std::string position_;
  std::optional<std::string> data_error_;
};

}  // namespace

std::unique_ptr<Objective> next_token_objective(TrainingJob& job, DataParallel& replicas) {
  return std::make_unique<NextToken>(job, replicas);
}

}  // namespace tonic
