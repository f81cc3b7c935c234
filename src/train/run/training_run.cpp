#include "train/run/training_run.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <numeric>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "core/error.h"
#include "data/train_tokenizer.h"
#include "text/utf8.h"
#include "train/objective/next_token.h"
#include "train/report/run_log.h"
#include "train/run/folder.h"
#include "train/run/schedule.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMaxSkipsInARow = 10;
constexpr auto kAutomaticSaveInterval = std::chrono::minutes(10);

constexpr double kFineTuningHeldOut = 0.05;

// A file's name need not be UTF-8.
std::string as_utf8(std::string name) { return take_complete_utf8(name); }

double rounded(double value, double scale) { return std::round(value * scale) / scale; }

class TrainingRun {
 public:
  // Checks the job, cheapest checks first, and opens its data.
  TrainingRun(const RankContext& rank, TrainingJob job)
      : backend_(rank.backend),
        job_(std::move(job)),
        method_(job_.method()),
        replicas_(rank, job_),
        folder_(job_.folder),
        resumed_from_(folder_.resume_point()) {
    Json definition = job_.model_definition();
    folder_.require_same(definition);
    if (resumed_from_) {
      state_ = RunState::read(*resumed_from_);
      continue_from(parse_json(state_.data_position, resumed_from_->string()), job_.data);
    }
    folder_.stored().inherit(settings_);
    if (settings_.held_out == Settings::kAutomatic)
      settings_.held_out = folder_.stored().fields().value("held_out", kFineTuningHeldOut);
    // Automatic sizes await the data, but a model that cannot fit is refused before that is read.
    const int64_t first_size = std::max<int64_t>(settings_.batch_size, 1);
    const int64_t first_length = settings_.seq_len != Settings::kAutomatic
                                     ? settings_.seq_len
                                     : replicas_.fitting_length(kFineTuningRow, 0);
    fit(first_size, first_length, 0);

    open_data();
    // Before the settings, which other data would change too.
    definition["data_fingerprint"] = data().fingerprint;
    folder_.require_same(definition);
    settle_schedule(settings_, data().rows_per_epoch, data().rows_in_epochs);
    folder_.stored().extend(settings_, state_.step);
    // A handful of chats would otherwise be mostly padding.
    const int64_t row_tokens = std::min(settings_.seq_len, round_up(data().longest_sequence, Tile::kRows));
    const int64_t sequences = settings_.batch_size * data().sequences_per_row;
    if (sequences != first_size || row_tokens != first_length || !job_.chat_tokens.empty() ||
        job_.sharing.any() || settings_.max_memory > 0)
      fit(sequences, row_tokens, data().memory.stream_bytes);
    if (method_.lora) settings_.lora_alpha = method_.lora->alpha;
    definition.update(defining_settings(settings_));
    folder_.require_same(definition);
    if (resumed_from_) objective_->seek(parse_json(state_.data_position, resumed_from_->string()));
    objective_->prepare();

    folder_.require_room(settings_, state_.step, checkpoint_bytes(job_, replicas_.trainer()),
                         data().has_held_out);
    folder_.begin(definition, facts());
    folder_.tidy(settings_.keep, state_.best_step);
    progress_.emplace(settings_.steps);
    for (const std::string& repair : folder_.repairs()) progress_->note(repair);
    log_.emplace(job_.folder, outline(definition), state_.step, *progress_);
  }

  TrainingOutcome run(StopRequests& stops) {
    int stop_signal = 0;
    if (state_.step < settings_.steps) {
      announce();
      try {
        stop_signal = take_steps(stops);
      } catch (const Error& error) {
        log_->write_report(RunStatus::failed, as_utf8(error.what()));
        throw;
      }
    } else {
      progress_->note(fmt::format("{} has taken all of its {} steps: a larger --steps trains it for longer",
                                  job_.folder.string(), settings_.steps));
    }
    replicas_.dismiss();
    log_->write_report(stop_signal != 0 ? RunStatus::stopped : RunStatus::finished);
    return {job_.folder, state_, stop_signal, data().unigram_entropy};
  }

 private:
  void fit(int64_t batch_size, int64_t seq_len, int64_t data_bytes) {
    replicas_.fit(batch_size, seq_len, state_.ranks == replicas_.size() ? state_.micro_batch : 0, data_bytes);
  }

  const DataOutline& data() const { return objective_->data(); }

  void open_data() {
    const int64_t vocabulary = job_.model.spec.vocabulary;
    if (job_.base == nullptr && !job_.tokenizer) {
      job_.tokenizer = resumed_from_ ? Tokenizer::load(*resumed_from_)
                                     : train_tokenizer(job_.data, vocabulary, tokenizer_memory(settings_),
                                                       [](std::string_view line) { Progress(0).note(line); });
    }
    require(job_.tokenizer || job_.chat_template.empty(), "--chat-template needs a model with a tokenizer");
    if (job_.tokenizer) job_.tokenizer = with_chat_template(*job_.tokenizer, job_.chat_template);

    objective_ = Objective::open(job_, replicas_);
    job_.adopt_stop_tokens(data().has_chats);
    job_.prepare_adapter(resumed_from_, data().has_chats);
  }

  std::string describe_model() const {
    const Model& model = replicas_.trainer().model();
    std::string text = fmt::format("{} with {} parameters, in {}", job_.model.family->name(),
                                   format_count(model.parameters().count()), job_.dtype_name());
    if (job_.model.spec.drafter)
      return fmt::format("a DSpark drafter of {}, for {}", text, as_utf8(job_.base_name));
    if (!job_.base_name.empty()) text += ", from " + as_utf8(job_.base_name);
    if (!method_.lora) return text;
    const LoraSpec& lora = *model.format().lora;
    text += fmt::format("; LoRA of rank {} trains {} more", lora.rank,
                        format_count(lora.count(model.parameters())));
    if (lora.tokens.empty()) return text;
    return fmt::format("{}, with the rows of {} tokens", text, lora.tokens.begin()->second.size());
  }

  std::vector<std::string> describe_data() const {
    std::vector<std::string> lines;
    for (const SourceInfo& source : data().sources) lines.push_back(as_utf8(source.summary));
    for (const SourceInfo& source : data().eval_sources)
      lines.push_back("for evaluation, " + as_utf8(source.summary));
    return lines;
  }

  // What run.json tells beside the definition. A model card is written from it.
  Json facts() const {
    Json facts = {{"unigram_entropy", data().unigram_entropy}, {"base", as_utf8(job_.base_name)}};
    for (const SourceInfo& source : data().sources)
      facts["sources"].push_back({{"name", as_utf8(source.name)}, {"weight", source.weight}});
    return facts;
  }

  RunOutline outline(const Json& definition) const {
    RunOutline outline{as_utf8(canonical(job_.folder).filename()), describe_model(), settings_.steps};
    for (const SourceInfo& source : data().sources)
      outline.sources.push_back({as_utf8(source.name), source.weight});
    outline.data_summaries = describe_data();
    for (const auto& [name, value] : definition.items()) {
      if (value.is_null()) continue;
      outline.settings.emplace_back(name, value.is_string() ? value.get<std::string>() : value.dump());
    }
    return outline;
  }

  void announce() {
    const StepPlan& plan = replicas_.trainer().plan();
    const double epochs = static_cast<double>(settings_.steps * settings_.batch_size) / data().rows_per_epoch;
    progress_->note("Model: " + describe_model());
    for (const std::string& line : describe_data()) progress_->note("Data: " + line);
    progress_->note(
        fmt::format("Plan: {} steps of {} x {} tokens ({:.1f} epochs); micro-batch {}{}; {} of memory{}",
                    settings_.steps, settings_.batch_size, plan.seq_len, epochs, plan.micro_batch,
                    plan.recompute == Recompute::full ? " with recomputation" : "",
                    format_bytes(expected_peak_bytes(replicas_.trainer()) +
                                 (backend_.info().is_host ? data().memory.bytes_to_come : 0)),
                    replicas_.size() > 1
                        ? fmt::format(" on each of {} ranks, at ZeRO stage {}", replicas_.size(), plan.zero)
                        : ""));
    progress_->note("Report: " + (job_.folder / "report.html").string());
    if (const std::string note = text_only_note(job_.model); !note.empty()) progress_->note(note);
    if (!job_.model.noise_fields.empty()) {
      progress_->note(
          fmt::format("Training without the model's {}", fmt::join(job_.model.noise_fields, ", ")));
    }
    if (!resumed_from_) return;
    progress_->note(fmt::format("Resuming after step {}, from {}", state_.step, resumed_from_->string()));
    if (!settings_.extensions.empty()) progress_->note(describe_extension(settings_));
    if (state_.ranks != replicas_.size()) {
      progress_->note(
          fmt::format("The number of ranks was {}, so sums will round differently", state_.ranks));
    } else if (state_.micro_batch != plan.micro_batch || state_.device != backend_.info().kind) {
      progress_->note(fmt::format("The micro-batch was {} and the device {}, so sums will round differently",
                                  state_.micro_batch, state_.device));
    }
  }

  // Returns the signal that cut the steps short, or zero.
  int take_steps(StopRequests& stops) {
    log_->write_report(RunStatus::training);
    replicas_.start(resumed_from_);
    state_.ranks = replicas_.size();
    state_.device = backend_.info().kind;
    state_.micro_batch = replicas_.trainer().plan().micro_batch;
    objective_->start();
    saved_step_ = state_.step;
    try {
      if (state_.step == 0 && !job_.base_name.empty()) evaluate_base();
      stops.start_listening();
      return take_remaining_steps(stops);
    } catch (const Setback& setback) {
      if (state_.step == 0) throw;
      if (saved_step_ < state_.step) save();
      fail("{} (the run is saved after step {})", setback.what(), state_.step);
    }
  }

  int take_remaining_steps(const StopRequests& stops) {
    auto last_save = Clock::now();
    while (true) {
      take_step();
      const int stop_signal = stops.received();
      const bool is_last = state_.step == settings_.steps;
      const bool save_is_due = settings_.save_every == Settings::kAutomatic
                                   ? Clock::now() - last_save >= kAutomaticSaveInterval
                                   : state_.step % settings_.save_every == 0;

      // While steps are being skipped, a save would only push out the checkpoints from before the trouble.
      const bool must_save = is_last || stop_signal != 0 || state_.best_step == state_.step;
      if (must_save || (save_is_due && skips_in_a_row_ == 0)) {
        save();
        last_save = Clock::now();
      }
      if (is_last) return 0;
      if (stop_signal != 0) return stop_signal;
    }
  }

  void take_step() {
    const auto start = Clock::now();
    const int64_t step = state_.step + 1;
    StepRecord record{.step = step,
                      .lr = static_cast<float>(learning_rate(settings_, step)),
                      .initial_held_out_loss = std::exchange(initial_.held_out_loss, {}),
                      .initial_measures = std::exchange(initial_.held_out_measures, {}),
                      .initial_samples = std::exchange(initial_.samples, {})};
    const int64_t tokens = objective_->take_step(record, state_.step - state_.skipped);
    const Seconds took = Clock::now() - start;
    record.skipped = !std::isfinite(record.grad_norm);
    record.tokens = std::reduce(record.source_tokens.begin(), record.source_tokens.end());
    record.tokens_s = rounded(tokens / took.count(), 1e2);
    record.data_wait_s = rounded(record.data_wait_s, 1e6);
    record.time = std::time(nullptr);

    state_.step = step;
    state_.data_position = objective_->position();
    state_.skipped += record.skipped ? 1 : 0;
    skips_in_a_row_ = record.skipped ? skips_in_a_row_ + 1 : 0;
    if (record.skipped)
      progress_->note(fmt::format("step {}: skipped, because its gradient is not finite", step));
    progress_->update(record, tokens, took);

    try {
      if (step % settings_.eval_every == 0 || step == settings_.steps) evaluate(record);
    } catch (const Setback&) {
      log_->append(record);  // The step itself is whole.
      throw;
    }
    log_->append(record);
    require(
        skips_in_a_row_ < std::min(kMaxSkipsInARow, settings_.steps),
        "the gradient was not finite in {} steps in a row, up to step {}: start a new run with a lower --lr",
        skips_in_a_row_, step);
  }

  // What the fine-tune is to improve on. The first step's record carries it.
  void evaluate_base() {
    objective_->evaluate(initial_, *progress_);
    state_.initial_reward = initial_.held_out_reward();
    if (std::isfinite(initial_.held_out_loss.value_or(NAN))) state_.initial_loss = initial_.held_out_loss;
  }

  void evaluate(StepRecord& record) {
    objective_->evaluate(record, *progress_);
    state_.held_out_reward = record.held_out_reward();
    state_.held_out_loss = record.held_out_loss;
    if (!record.held_out_loss || !std::isfinite(*record.held_out_loss)) return;
    if (state_.best_step > 0 && *record.held_out_loss >= state_.best_loss) return;
    state_.best_step = record.step;
    state_.best_loss = *record.held_out_loss;
  }

  void save() {
    folder_.make_room(checkpoint_bytes(job_, replicas_.trainer()), settings_.keep);
    folder_.save(state_.step, [&](const Path& checkpoint) {
      save_training(checkpoint, job_, replicas_.trainer(), std::bind_front(&DataParallel::read, &replicas_),
                    state_);
    });
    folder_.tidy(settings_.keep, state_.best_step);
    saved_step_ = state_.step;
  }

  Backend& backend_;
  TrainingJob job_;
  Settings& settings_ = job_.settings;
  Method method_;
  DataParallel replicas_;
  RunFolder folder_;
  std::optional<Path> resumed_from_;
  RunState state_;
  std::unique_ptr<Objective> objective_;
  std::optional<Progress> progress_;
  std::optional<RunLog> log_;

  StepRecord initial_;
  int64_t saved_step_ = 0;
  int64_t skips_in_a_row_ = 0;
};

}  // namespace

TrainingOutcome run_training(const RankContext& rank, TrainingJob job, StopRequests& stops) {
  return TrainingRun(rank, std::move(job)).run(stops);
}

}  // namespace tonic
