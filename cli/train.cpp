#include "train.h"

#include <cinttypes>
#include <cstdio>

#include "checkpoint/presets.h"
#include "core/error.h"
#include "core/sizes.h"
#include "model_source.h"
#include "output.h"
#include "train/recipe.h"
#include "train/run_checksums.h"
#include "train/training_run.h"

namespace tonic {
namespace {

TrainingJob job_from_scratch(const TrainOptions& options) {
  const Recipe recipe = read_recipe(options.config, options.arch);
  TrainingJob job{.model = recipe.model, .settings = recipe.settings};
  if (options.tokenizer.empty()) return job;

  job.tokenizer = load_tokenizer(options.tokenizer);
  int64_t& vocabulary = job.model.spec.vocabulary;
  if (!recipe.fixed_vocabulary) vocabulary = round_up(job.tokenizer->vocab_size(), 64);  // For whole tiles.
  require(vocabulary >= job.tokenizer->vocab_size(),
          "{}: vocab_size is {}, but the tokenizer {} has {} tokens", options.config, vocabulary,
          options.tokenizer, job.tokenizer->vocab_size());
  return job;
}

TrainingJob fine_tuning_job(const TrainOptions& options, bool with_lora) {
  require(options.arch.empty() && options.tokenizer.empty(),
          "a model to fine-tune has its own --arch and --tokenizer");
  const ModelSource source = ModelSource::open(options.model);
  verify_weights(source.folder());
  const Recipe recipe = fine_tuning_recipe(source.config(), with_lora, options.config);
  return {.model = recipe.model,
          .settings = recipe.settings,
          .base = source.shared_checkpoint(),
          .base_name = source.base_name(),
          .base_fingerprint = source.checkpoint()->fingerprint(),
          .tokenizer = source.tokenizer_if_any()};
}

void print_outcome(const TrainingOutcome& outcome, const Path& folder) {
  const RunState& state = outcome.state;
  print_line(fmt::format("Trained {} steps: {}", state.step, (folder / "latest").string()));
  if (state.held_out_loss && state.initial_loss) {
    print_line(fmt::format("Held-out loss {:.3f} nats, from {:.3f} before the first step",
                           *state.held_out_loss, *state.initial_loss));
  } else if (state.held_out_loss) {
    print_line(fmt::format("Held-out loss {:.3f} nats, against a unigram entropy of {:.3f}",
                           *state.held_out_loss, outcome.unigram_entropy));
  }
  if (state.best_step > 0 && state.best_step < state.step) {
    print_line(fmt::format("It was lowest, at {:.3f}, after step {}: {}", state.best_loss, state.best_step,
                           (folder / "best").string()));
  }
}

// Flags win.
void fill_in(TrainOptions& options, JobFile file) {
  const auto fill = [](auto& flag, auto& from_file) {
    if (flag.empty()) flag = std::move(from_file);
  };
  fill(options.model, file.model);
  fill(options.chat_template, file.chat_template);
  fill(options.output_dir, file.output_dir);
  if (options.data.sources.empty()) fill(options.data.weights, file.data.weights);
  for (const auto list : {&DataSpec::sources, &DataSpec::fields, &DataSpec::columns, &DataSpec::excluded,
                          &DataSpec::eval_sources})
    fill(options.data.*list, file.data.*list);
}

TrainingJob read_job(TrainOptions options) {
  require(!options.config.empty() || !options.model.empty(),
          "train needs --config to start from scratch, or --model to fine-tune");
  require(!is_preset(options.config) || options.model.empty(),
          "--config {} starts from scratch, so it does not go with --model", options.config);
  const JobFile file = read_job_file(options.config);
  fill_in(options, file);
  require(!options.data.sources.empty(), "--data is required");
  require(!options.output_dir.empty(), "--output-dir is required, and may not be empty");
  const auto has_flag = [&](std::string_view name) { return options.settings.contains(name); };
  require(!has_flag("epochs") || !has_flag("steps"), "--epochs rules out --steps");

  TrainingJob job = options.model.empty() ? job_from_scratch(options)
                                          : fine_tuning_job(options, has_flag("lora") || file.has_lora);
  if (has_flag("steps")) job.settings.epochs = 0;
  job.chat_template = options.chat_template;
  job.data = options.data;
  job.data.output_folder = options.output_dir;
  job.folder = options.output_dir;
  for (const Setting& setting : all_settings()) {
    const auto text = options.settings.find(setting.name);
    if (text != options.settings.end()) setting.assign(job.settings, text->second, setting.flag());
  }
  return job;
}

int train_as_rank(const TrainOptions& options, const Ranks& ranks) {
  TrainingJob job = leader_first(ranks, [&] { return read_job(options); });
  const RankDevice device = open_device(options.device, ranks);
  job.dtype =
      training_dtype(options.device.dtype, device.backend->info(), job.model.spec, job.base == nullptr);
  const Workplace place{*device.backend, ranks, device.communicator.get(), device.sharers};
  if (!ranks.leads()) {
    Team(place, job).follow();
    return 0;
  }
  const Path folder = job.folder;
  const TrainingOutcome outcome = run_training(place, std::move(job));
  if (outcome.stop_signal != 0) {
    // Unlike fmt::print, this does not throw if the terminal has gone.
    std::fprintf(stderr, "Stopped and saved after step %" PRId64 ". The same command resumes the run.\n",
                 outcome.state.step);
    return 128 + outcome.stop_signal;
  }
  print_outcome(outcome, folder);
  return 0;
}

}  // namespace

int run_train(const TrainOptions& options) {
  return run_on_ranks(options.device, std::bind_front(train_as_rank, options));
}

}  // namespace tonic
