#include "train/training_run.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "checkpoint/staged_folder.h"
#include "checkpoint/write_model.h"
#include "core/error.h"
#include "train/progress.h"
#include "train/run_folder.h"
#include "train/stop_signals.h"
#include "train/trainer.h"

namespace tonic {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMaxSkipsInARow = 10;
constexpr auto kAutomaticSaveInterval = std::chrono::minutes(10);

// Within a checkpoint. They have a folder of their own, because some loaders take every *.safetensors at the
// top for weights.
constexpr const char* kStateFile = "training/state.json";
constexpr const char* kMomentsFile = "training/optimizer.safetensors";

// With the weights and the moments, all that a run needs to go on: the order of the data follows from the
// step.
struct RunState {
  int64_t step = 0;
  int64_t skipped = 0;
  int64_t micro_batch = 0;
  std::optional<double> held_out_loss;

  static RunState read(const Path& checkpoint) {
    constexpr int64_t kLimit = int64_t{1} << 32;
    const Path file = checkpoint / kStateFile;
    const Json json = read_versioned(file);
    ConfigReader fields(json, file.string());
    RunState state{.step = fields.size("step", kLimit),
                   .skipped = fields.size("skipped", kLimit, 0),
                   .micro_batch = fields.size("micro_batch", kLimit)};
    if (fields.has("held_out_loss")) state.held_out_loss = fields.number("held_out_loss");
    return state;
  }

  void write(const Path& checkpoint) const {
    Json json = {{"version", RunFolder::kVersion}, {"step", step}, {"micro_batch", micro_batch}};
    if (skipped > 0) json["skipped"] = skipped;
    if (held_out_loss) json["held_out_loss"] = *held_out_loss;
    write_json(checkpoint / kStateFile, json);
  }
};

// Enough to read the loss to a few hundredths, and little beside the cost of training. A corpus that cannot
// spare one sequence is trained on whole.
int64_t held_out_targets(const Settings& settings, const Corpus& corpus) {
  const auto share = static_cast<int64_t>(settings.held_out * static_cast<double>(corpus.tokens()));
  return share < settings.seq_len ? 0 : std::min(share, std::max<int64_t>(16384, 4 * settings.step_tokens()));
}

void adopt_special_tokens(ModelConfig& model, const Tokenizer& tokenizer) {
  model.bos_id = tokenizer.bos_id();
  for (const std::optional<int32_t> id : {tokenizer.eos_id(), tokenizer.find_token("<|im_end|>")}) {
    if (id && std::ranges::count(model.eos_ids, *id) == 0) model.eos_ids.push_back(*id);
  }
}

// The part of a run's definition that is known before its data is read.
Json model_definition(const TrainingJob& job) {
  Json definition = model_fields(job.model);
  definition["dtype"] = name_of(job.dtype);
  definition["initial_weights"] = job.base != nullptr ? job.base->fingerprint() : "random";
  definition["tokenizer"] = job.base != nullptr || job.tokenizer ? "given" : "trained";
  return definition;
}

class TrainingRun {
 public:
  // Checks the job, cheapest checks first, and reads its data.
  TrainingRun(Backend& backend, TrainingJob job)
      : job_(std::move(job)), folder_(job_.folder), resumed_from_(folder_.newest_checkpoint()) {
    Json definition = model_definition(job_);
    folder_.require_same(definition);
    if (resumed_from_) state_ = RunState::read(*resumed_from_);
    trainer_ = fit_trainer(backend, job_.model.spec, job_.dtype, settings_, state_.micro_batch);

    read_data();
    definition["data_fingerprint"] = corpus_->fingerprint();
    definition.update(defining_settings(settings_));
    folder_.begin(definition, {{"unigram_entropy", unigram_entropy_}}, state_.step);
    progress_.emplace(settings_.steps);
  }

  TrainingOutcome run() {
    int stop_signal = 0;
    if (state_.step < settings_.steps) {
      announce();
      load_weights();
      stop_signal = take_steps();
    } else {
      progress_->note(fmt::format("{} has taken all of its {} steps", job_.folder.string(), settings_.steps));
    }
    return {state_.step, stop_signal, unigram_entropy_, state_.held_out_loss};
  }

 private:
  void read_data() {
    const int64_t vocabulary = job_.model.spec.vocabulary;
    if (job_.base == nullptr) {
      if (!job_.tokenizer) {
        job_.tokenizer =
            resumed_from_ ? Tokenizer::load(*resumed_from_) : train_tokenizer(job_.sources, vocabulary);
      }
      adopt_special_tokens(job_.model, *job_.tokenizer);
    }
    corpus_ = Corpus::load(job_.sources, job_.tokenizer ? &*job_.tokenizer : nullptr, vocabulary);

    Split split = hold_out(corpus_->documents(), held_out_targets(settings_, *corpus_));
    held_out_ = std::move(split.held_out);
    unigram_entropy_ = unigram_entropy(split.train, vocabulary);
    packer_.emplace(std::move(split.train), settings_.batch_size, settings_.seq_len, settings_.seed);
    settle_schedule(settings_, packer_->targets_per_epoch());
  }

  void announce() {
    const StepPlan& plan = trainer_->plan();
    const double epochs =
        static_cast<double>(settings_.steps * settings_.step_tokens()) / packer_->targets_per_epoch();
    progress_->note(fmt::format("Model: {} with {} parameters, in {}", job_.model.family->name(),
                                format_count(trainer_->model().parameters().count()), name_of(job_.dtype)));
    progress_->note(fmt::format("Data: {} tokens in {} documents; unigram entropy {:.3f} nats{}",
                                format_count(corpus_->tokens()), corpus_->documents().size(),
                                unigram_entropy_, held_out_.empty() ? "; none held out" : ""));
    progress_->note(fmt::format(
        "Plan: {} steps of {} x {} tokens ({:.1f} epochs); micro-batch {}{}; {} of memory", settings_.steps,
        plan.batch_size, plan.seq_len, epochs, plan.micro_batch,
        plan.recompute == Recompute::full ? " with recomputation" : "", format_bytes(trainer_->bytes())));
    if (!job_.model.noise_fields.empty()) {
      progress_->note(
          fmt::format("Training without the model's {}", fmt::join(job_.model.noise_fields, ", ")));
    }
    if (!resumed_from_) return;
    progress_->note(fmt::format("Resuming after step {}, from {}", state_.step, resumed_from_->string()));
    if (state_.micro_batch != plan.micro_batch) {
      progress_->note(
          fmt::format("The micro-batch was {}, so sums will round differently", state_.micro_batch));
    }
  }

  void load_weights() {
    trainer_->allocate();
    Optimizer& optimizer = trainer_->optimizer();
    if (resumed_from_) {
      const Checkpoint checkpoint(*resumed_from_);
      require(checkpoint.config().spec == job_.model.spec, "{} does not hold this run's model",
              resumed_from_->string());
      optimizer.load_weights(checkpoint.rows());
      optimizer.load_moments(*resumed_from_ / kMomentsFile);
    } else {
      optimizer.load_weights(job_.base != nullptr ? job_.base->rows()
                                                  : initial_weights(job_.model.spec, settings_.seed));
    }
    state_.micro_batch = trainer_->plan().micro_batch;
  }

  // Returns the signal that cut the steps short, or zero.
  int take_steps() {
    const StopSignals signals;
    auto last_save = Clock::now();
    trainer_->stage(packer_->batch(state_.step));
    while (true) {
      take_step();
      const int stop_signal = signals.received();
      const bool is_last = state_.step == settings_.steps;
      const bool save_is_due = settings_.save_every == Settings::kAutomatic
                                   ? Clock::now() - last_save >= kAutomaticSaveInterval
                                   : state_.step % settings_.save_every == 0;
      if (is_last || save_is_due || stop_signal != 0) {
        save();
        last_save = Clock::now();
      }
      if (is_last) return 0;
      if (stop_signal != 0) return stop_signal;
    }
  }

  void take_step() {
    const auto start = Clock::now();
    const int64_t step = ++state_.step;
    const AdamControls controls = adam_controls(settings_, step, step - state_.skipped);
    trainer_->launch(controls);
    if (step < settings_.steps) trainer_->stage(packer_->batch(step));
    const StepResult result = trainer_->collect();
    const Seconds took = Clock::now() - start;

    Json metrics = {{"step", step},
                    {"loss", result.loss},
                    {"lr", controls.learning_rate},
                    {"grad_norm", result.gradient_norm},
                    {"tokens", step * settings_.step_tokens()},
                    {"tokens_s", std::round(result.targets / took.count() * 100) / 100}};
    if (std::isfinite(result.gradient_norm)) {
      skips_in_a_row_ = 0;
    } else {
      ++state_.skipped;
      ++skips_in_a_row_;
      metrics["skipped"] = true;
      progress_->note(fmt::format("step {}: skipped, because its gradient is not finite", step));
    }
    progress_->update(step, result.loss, result.targets, took);

    if (!held_out_.empty() && (step % settings_.eval_every == 0 || step == settings_.steps)) {
      state_.held_out_loss = trainer_->scorer().score(held_out_).loss();
      metrics["held_out_loss"] = *state_.held_out_loss;
      progress_->note(fmt::format("step {}: held-out loss {:.3f}", step, *state_.held_out_loss));
    }
    folder_.append_metrics(metrics);
    require(
        skips_in_a_row_ < std::min(kMaxSkipsInARow, settings_.steps),
        "the gradient was not finite in {} steps in a row, up to step {}: start a new run with a lower --lr",
        skips_in_a_row_, step);
  }

  void save() {
    folder_.save(state_.step, settings_.keep, [&](const Path& checkpoint) {
      write_model(checkpoint, job_.model, WeightFormat::f32, trainer_->optimizer().masters());
      if (job_.tokenizer) job_.tokenizer->save(checkpoint);
      create_folder((checkpoint / kStateFile).parent_path());
      trainer_->optimizer().save_moments(checkpoint / kMomentsFile);
      state_.write(checkpoint);
    });
  }

  TrainingJob job_;
  Settings& settings_ = job_.settings;
  RunFolder folder_;
  std::optional<Path> resumed_from_;
  RunState state_;
  int64_t skips_in_a_row_ = 0;
  std::unique_ptr<Trainer> trainer_;
  std::optional<Corpus> corpus_;
  std::vector<Document> held_out_;
  double unigram_entropy_ = 0;
  std::optional<Packer> packer_;
  std::optional<Progress> progress_;
};

}  // namespace

TrainingOutcome run_training(Backend& backend, TrainingJob job) {
  return TrainingRun(backend, std::move(job)).run();
}

double unigram_entropy(std::span<const Document> documents, int64_t vocabulary) {
  std::vector<int64_t> counts(vocabulary);
  double total = 0;
  for (const Document& document : documents) {
    for (const int32_t target : document.subspan(1)) ++counts[target];
    total += static_cast<double>(document.size() - 1);
  }
  double entropy = 0;
  for (const int64_t count : counts) {
    if (count > 0) entropy -= count / total * std::log(count / total);
  }
  return entropy;
}

}  // namespace tonic
