#include "train/run/training_run.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ctime>
#include <numeric>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "core/error.h"
#include "data/train_tokenizer.h"
#include "text/utf8.h"
#include "train/report/run_log.h"
#include "train/run/folder.h"
#include "train/run/monitor.h"
#include "train/run/schedule.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMaxSkipsInARow = 10;
constexpr auto kAutomaticSaveInterval = std::chrono::minutes(10);

// Fine-tuning takes rows of at least this many tokens, if they fit, and holds out this share of its data.
constexpr int64_t kFineTuningRow = 1024;
constexpr double kFineTuningHeldOut = 0.05;

// A step's rows, and the stream as it stood after them. The stream itself runs a step ahead.
struct StepData {
  OwnedRows rows;
  std::string position;
  std::vector<int64_t> source_tokens;
  int64_t tokens = 0;
  Seconds wait{};
};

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
    const int64_t first_length =
        settings_.seq_len != Settings::kAutomatic ? settings_.seq_len : fitting_length(kFineTuningRow, 0);
    fit(first_size, first_length, 0);

    open_data();
    // Before the settings, which other data would change too.
    definition["data_fingerprint"] = stream_->fingerprint();
    folder_.require_same(definition);
    settle_schedule(settings_, stream_->rows_per_epoch(), stream_->rows_in(settings_.epochs));
    folder_.stored().extend(settings_, state_.step);
    // A handful of chats would otherwise be mostly padding.
    const int64_t row_tokens = std::min(settings_.seq_len, round_up(stream_->most_row_tokens(), Tile::kRows));
    const int64_t data_bytes = stream_->first_windows().stream_bytes;
    if (settings_.batch_size != first_size || row_tokens != first_length || !job_.chat_tokens.empty() ||
        settings_.max_memory > 0)
      fit(settings_.batch_size, row_tokens, data_bytes);
    if (method_.lora) settings_.lora_alpha = method_.lora->alpha;
    definition.update(defining_settings(settings_));
    folder_.require_same(definition);
    if (resumed_from_) stream_->seek(parse_json(state_.data_position, resumed_from_->string()));
    monitor_.emplace(job_, *stream_, replicas_);

    const auto holds_out = [](const SourceInfo& source) { return !source.held_out.empty(); };
    folder_.require_room(
        settings_, state_.step, checkpoint_bytes(job_, replicas_.trainer()),
        std::ranges::any_of(stream_->sources(), holds_out) || !stream_->eval_sources().empty());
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
    return {job_.folder, state_, stop_signal, stream_->unigram_entropy()};
  }

 private:
  void fit(int64_t batch_size, int64_t seq_len, int64_t data_bytes) {
    replicas_.fit(batch_size, seq_len, state_.ranks == replicas_.size() ? state_.micro_batch : 0, data_bytes);
  }

  // As far as the context and the memory allow.
  int64_t fitting_length(int64_t wanted, int64_t data_bytes) const {
    const int64_t batch_size =
        settings_.batch_size != Settings::kAutomatic ? settings_.batch_size : 2 * replicas_.size();
    return replicas_.longest_sequence(batch_size, std::min(wanted, job_.model.spec.context), data_bytes);
  }

  // A sample of the data may have missed its longest chat, so there is room to spare.
  int64_t length_for(const FirstWindows& data) const {
    const int64_t longest = std::max(data.longest_prompted, kFineTuningRow);
    return fitting_length(
        data.are_whole ? round_up(longest, 256) : static_cast<int64_t>(std::bit_ceil<uint64_t>(longest)),
        data.stream_bytes);
  }

  void open_data() {
    const int64_t vocabulary = job_.model.spec.vocabulary;
    if (job_.base == nullptr && !job_.tokenizer) {
      job_.tokenizer = resumed_from_ ? Tokenizer::load(*resumed_from_)
                                     : train_tokenizer(job_.data, vocabulary, tokenizer_memory(settings_),
                                                       [](std::string_view line) { Progress(0).note(line); });
    }
    require(job_.tokenizer || job_.chat_template.empty(), "--chat-template needs a model with a tokenizer");
    if (job_.tokenizer) job_.tokenizer = with_chat_template(*job_.tokenizer, job_.chat_template);

    // Enough is held out to read the loss to a few hundredths, and little beside the cost of training. In
    // fine-tuning the batch size may follow from the data, so it has no say.
    StreamOptions options{.vocabulary = vocabulary,
                          .seq_len = settings_.seq_len,
                          .seed = static_cast<uint64_t>(settings_.seed),
                          .held_out_share = settings_.held_out,
                          .held_out_targets = 16384,
                          .held_out_rows = 4 * (job_.base != nullptr ? 1 : settings_.batch_size)};
    if (settings_.seq_len == Settings::kAutomatic) {
      options.seq_len = job_.model.spec.usual_context();
      options.choose_seq_len = std::bind_front(&TrainingRun::length_for, this);
    }
    stream_.emplace(job_.data, job_.tokenizer ? &*job_.tokenizer : nullptr, options);
    if (std::exchange(settings_.seq_len, stream_->seq_len()) == Settings::kAutomatic) {
      // Longer rows make a step no larger.
      settings_.largest_batch = std::clamp<int64_t>(
          settings_.largest_batch * kFineTuningRow / settings_.seq_len, 1, settings_.largest_batch);
    }
    job_.adopt_stop_tokens(stream_->has_chats());
    job_.prepare_adapter(resumed_from_, stream_->has_chats());
  }

  std::string describe_model() const {
    const Model& model = replicas_.trainer().model();
    std::string text = fmt::format("{} with {} parameters, in {}", job_.model.family->name(),
                                   format_count(model.parameters().count()), job_.dtype_name());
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
    for (const SourceInfo& source : stream_->sources()) lines.push_back(as_utf8(source.summary));
    for (const SourceInfo& source : stream_->eval_sources())
      lines.push_back("for evaluation, " + as_utf8(source.summary));
    return lines;
  }

  // What run.json tells beside the definition. A model card is written from it.
  Json facts() const {
    Json facts = {{"unigram_entropy", stream_->unigram_entropy()}, {"base", as_utf8(job_.base_name)}};
    for (const SourceInfo& source : stream_->sources())
      facts["sources"].push_back({{"name", as_utf8(source.name)}, {"weight", source.weight}});
    return facts;
  }

  RunOutline outline(const Json& definition) const {
    RunOutline outline{as_utf8(canonical(job_.folder).filename()), describe_model(), settings_.steps};
    for (const SourceInfo& source : stream_->sources())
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
    const double epochs =
        static_cast<double>(settings_.steps * settings_.batch_size) / stream_->rows_per_epoch();
    progress_->note("Model: " + describe_model());
    for (const std::string& line : describe_data()) progress_->note("Data: " + line);
    progress_->note(
        fmt::format("Plan: {} steps of {} x {} tokens ({:.1f} epochs); micro-batch {}{}; {} of memory{}",
                    settings_.steps, settings_.batch_size, plan.seq_len, epochs, plan.micro_batch,
                    plan.recompute == Recompute::full ? " with recomputation" : "",
                    format_bytes(expected_peak_bytes(replicas_.trainer()) +
                                 (backend_.info().is_host ? stream_->first_windows().bytes_to_come : 0)),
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
    stage_next();
    monitor_->offer_prompts(staged_.rows.rows);
    if (state_.step == 0 && !job_.base_name.empty()) evaluate_base();

    stops.start_listening();
    auto last_save = Clock::now();
    while (true) {
      take_step();
      const int stop_signal = stops.received();
      const bool is_last = state_.step == settings_.steps;
      const bool save_is_due = settings_.save_every == Settings::kAutomatic
                                   ? Clock::now() - last_save >= kAutomaticSaveInterval
                                   : state_.step % settings_.save_every == 0;

      // While steps are being skipped, a save would only push out the checkpoints from before the trouble.
      const bool must_save = is_last || stop_signal != 0 || data_error_ || state_.best_step == state_.step;
      if (must_save || (save_is_due && skips_in_a_row_ == 0)) {
        save();
        last_save = Clock::now();
      }
      if (is_last) return 0;
      if (stop_signal != 0) return stop_signal;
      if (data_error_) fail("{} (the run is saved after step {})", *data_error_, state_.step);
    }
  }

  void stage_next() {
    const auto start = Clock::now();
    staged_ = {stream_->next(settings_.batch_size)};
    staged_.wait = Clock::now() - start;
    staged_.position = stream_->position().dump();
    for (const SourceInfo& source : stream_->sources()) staged_.source_tokens.push_back(source.tokens_served);
    for (const Row& row : staged_.rows.rows) {
      for (const Excerpt& excerpt : row) staged_.tokens += excerpt.size();
    }
    replicas_.stage(staged_.rows.rows);
  }

  void take_step() {
    const auto start = Clock::now();
    const int64_t step = ++state_.step;
    const AdamControls controls = adam_controls(settings_, step, step - state_.skipped);
    replicas_.launch(controls);
    const StepData data = std::move(staged_);
    try {
      if (step < settings_.steps) stage_next();
    } catch (const Error& error) {
      data_error_ = error.what();  // The step that is under way is still good.
    }
    const StepResult result = replicas_.collect();
    const Seconds took = Clock::now() - start;

    state_.data_position = data.position;
    StepRecord record{.step = step,
                      .loss = result.loss,
                      .lr = controls.learning_rate,
                      .grad_norm = result.gradient_norm,
                      .skipped = !std::isfinite(result.gradient_norm),
                      .tokens = std::reduce(data.source_tokens.begin(), data.source_tokens.end()),
                      .source_tokens = data.source_tokens,
                      .tokens_s = rounded(data.tokens / took.count(), 1e2),
                      .data_wait_s = rounded(data.wait.count(), 1e6),
                      .time = std::time(nullptr),
                      .initial_held_out_loss = std::exchange(initial_.held_out_loss, {}),
                      .initial_samples = std::exchange(initial_.samples, {})};
    state_.skipped += record.skipped ? 1 : 0;
    skips_in_a_row_ = record.skipped ? skips_in_a_row_ + 1 : 0;
    if (record.skipped)
      progress_->note(fmt::format("step {}: skipped, because its gradient is not finite", step));
    progress_->update(step, result.loss, data.tokens, took);

    if (step % settings_.eval_every == 0 || step == settings_.steps) evaluate(record);
    log_->append(record);
    require(
        skips_in_a_row_ < std::min(kMaxSkipsInARow, settings_.steps),
        "the gradient was not finite in {} steps in a row, up to step {}: start a new run with a lower --lr",
        skips_in_a_row_, step);
  }

  // What the fine-tune is to improve on. The first step's record carries it.
  void evaluate_base() {
    monitor_->evaluate(initial_, *progress_);
    if (std::isfinite(initial_.held_out_loss.value_or(NAN))) state_.initial_loss = initial_.held_out_loss;
  }

  void evaluate(StepRecord& record) {
    monitor_->evaluate(record, *progress_);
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
  }

  Backend& backend_;
  TrainingJob job_;
  Settings& settings_ = job_.settings;
  Method method_;
  DataParallel replicas_;
  RunFolder folder_;
  std::optional<Path> resumed_from_;
  RunState state_;
  std::optional<TokenStream> stream_;
  std::optional<Monitor> monitor_;
  std::optional<Progress> progress_;
  std::optional<RunLog> log_;

  StepRecord initial_;
  StepData staged_;
  std::optional<std::string> data_error_;
  int64_t skips_in_a_row_ = 0;
};

}  // namespace

TrainingOutcome run_training(const RankContext& rank, TrainingJob job, StopRequests& stops) {
  return TrainingRun(rank, std::move(job)).run(stops);
}

}  // namespace tonic
