#include "runtime/train.h"

#include "checkpoint/presets.h"
#include "core/error.h"
#include "core/sizes.h"
#include "runtime/model_source.h"
#include "train/run/checksums.h"
#include "train/run/recipe.h"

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

}  // namespace

std::optional<TrainingOutcome> train(const TrainOptions& options, const Ranks& ranks, StopRequests& stops) {
  TrainingJob job = leader_first(ranks, [&] { return read_job(options); });
  const RankDevice device = open_device(options.device, ranks);
  job.dtype =
      training_dtype(options.device.dtype, device.backend->info(), job.model.spec, job.base == nullptr);
  job.frozen = frozen_encodings(job.model, options.device.dtype, job.settings.lora > 0);
  const RankContext rank{*device.backend, ranks, device.communicator.get(), device.sharers};
  if (ranks.leads()) return run_training(rank, std::move(job), stops);
  DataParallel(rank, job).follow();
  return std::nullopt;
}

}  // namespace tonic
