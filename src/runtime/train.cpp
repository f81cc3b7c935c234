#include "runtime/train.h"

#include "checkpoint/presets.h"
#include "core/error.h"
#include "core/sizes.h"
#include "data/example_set.h"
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

TrainingJob fine_tuning_job(const TrainOptions& options, bool with_lora, const std::string& objective) {
  require(options.arch.empty() && options.tokenizer.empty(),
          "a model to fine-tune has its own --arch and --tokenizer");
  const ModelSource source = ModelSource::open(options.model);
  verify_weights(source.folder());
  const Recipe recipe = fine_tuning_recipe(source.config(), with_lora, options.config, objective);
  return {.model = recipe.model,
          .settings = recipe.settings,
          .base = source.shared_checkpoint(),
          .base_name = source.base_name(),
          .base_fingerprint = source.checkpoint()->fingerprint(),
          .tokenizer = source.tokenizer_if_any()};
}

// The two models must mean the same by every id that the student can write.
void add_teacher(const std::string& name, const std::string& dtype, TrainingJob& job) {
  const ModelSource teacher = ModelSource::open(name);
  verify_weights(teacher.folder());
  require(teacher.spec().vocabulary >= job.model.spec.vocabulary,
          "the teacher {} has {} tokens, which are fewer than the student's {}", name,
          teacher.spec().vocabulary, job.model.spec.vocabulary);
  const std::optional<Tokenizer> theirs = teacher.tokenizer_if_any();
  const int64_t shared =
      theirs && job.tokenizer ? std::min(theirs->vocab_size(), job.tokenizer->vocab_size()) : 0;
  for (int32_t id = 0; id < shared; ++id) {
    require(theirs->token_bytes(id) == job.tokenizer->token_bytes(id),
            "the teacher {} has another tokenizer than the student: they differ at token {}", name, id);
  }
  job.teacher_weights = teacher.shared_checkpoint();
  job.teacher = {teacher.spec(), teacher.format(dtype == "f32" ? dtype : "auto").encodings,
                 static_cast<float>(job.settings.beta)};
}

// The model to fine-tune becomes the teacher, and a drafter with random weights takes its place. A Markov
// head of the published rank would cost a small model's drafts more than the rest of the drafter.
void replace_with_drafter(const ModelSource& source, const std::string& dtype, TrainingJob& job) {
  constexpr int64_t kWindow = 256;
  Settings& settings = job.settings;
  require(settings.lora == 0, "--lora does not go with --objective draft, which leaves the model alone");
  require(job.tokenizer.has_value(), "--objective draft needs a model with a tokenizer");
  require(job.rewards.size() == 0 && settings.z_loss == 0 && settings.sample_prompt.empty(),
          "--objective draft takes no reward, --z-loss or --sample-prompt");
  const ModelConfig target = job.model;
  const BlockDrafterSize usual;
  if (settings.draft_layers == Settings::kAutomatic)
    settings.draft_layers = std::clamp<int64_t>(std::ssize(target.spec.layers) / 6, 1, usual.layers);
  const int64_t markov_rank = std::min(round_up(ceil_div(target.spec.hidden, 6), 32), usual.markov_rank);

  job.model =
      block_drafter_config(target.spec, {settings.draft_layers, settings.draft_tokens, markov_rank, kWindow});
  job.model.spec.drafter->has_embedding = job.model.spec.drafter->has_head = false;
  job.model.carried = job.base->tables_for_drafter();
  job.model.eos_ids = target.eos_ids;
  job.teacher = {target.spec, source.format(dtype == "f32" ? dtype : "auto").encodings, 0};
  job.teacher_weights = std::exchange(job.base, nullptr);
}

// Checks what the objective needs beside its settings, and settles those that follow from others.
void settle_objective(const TrainOptions& options, TrainingJob& job) {
  Settings& settings = job.settings;
  const bool distills = settings.objective == "distill";
  require(settings.objective == "sft" || job.base != nullptr,
          "--objective {} starts from trained weights, so it needs --model", settings.objective);
  require(distills != options.teacher.empty(), "--objective distill and --teacher go together");
  require(settings.objective != "grpo" || job.rewards.size() > 0,
          "--objective grpo needs --reward or --reward-command");
  require(settings.samples_replies() || job.rewards.size() == 0,
          "a reward needs replies, so it is for --objective grpo, or distill on replies");
  require(settings.objective != "dpo" || settings.beta > 0, "--objective dpo needs a --beta above 0");
  require(!distills || settings.beta <= 1, "--objective distill needs a --beta from 0 to 1");
  require(!distills || settings.z_loss == 0, "--z-loss does not go with --objective distill");
  if (settings.epsilon_high == Settings::kAutomatic)
    settings.epsilon_high = settings.loss_type == "cispo" ? 5 : settings.epsilon;
  if (distills) add_teacher(options.teacher, options.device.dtype, job);
  if (settings.objective == "draft")
    replace_with_drafter(ModelSource::open(options.model), options.device.dtype, job);
}

// Only the leader reads data.
void settle_distillation(TrainingJob& job, const Ranks& ranks) {
  if (!job.teacher || job.settings.distill_on != "auto") return;
  const bool on_data = ranks.leads() && job.rewards.size() == 0 && begins_with_document(job.data);
  job.settings.distill_on = ranks.gather(int{on_data}).front() != 0 ? "data" : "replies";
}

// Flags win.
void fill_in(TrainOptions& options, JobFile file) {
  const auto fill = [](auto& flag, auto& from_file) {
    if (flag.empty()) flag = std::move(from_file);
  };
  fill(options.model, file.model);
  fill(options.teacher, file.teacher);
  fill(options.rewards.built_in, file.rewards);
  fill(options.rewards.commands, file.reward_commands);
  fill(options.chat_template, file.chat_template);
  fill(options.output_dir, file.output_dir);
  if (options.data.sources.empty()) fill(options.data.weights, file.data.weights);
  for (const auto list : {&DataSpec::sources, &DataSpec::fields, &DataSpec::columns, &DataSpec::excluded,
                          &DataSpec::eval_sources})
    fill(options.data.*list, file.data.*list);
}

void assign_flags(const TrainOptions& options, Settings& settings) {
  for (const auto& [name, _] : options.settings)
    require(std::ranges::count(all_settings(), name, &Setting::name) > 0, "there is no setting named {}",
            name);
  for (const Setting& setting : all_settings()) {
    const auto text = options.settings.find(setting.name);
    if (text != options.settings.end()) setting.assign(settings, text->second, setting.flag());
  }
}

void settle_precision(const DeviceOptions& options, const DeviceInfo& device, TrainingJob& job) {
  job.dtype = training_dtype(options.dtype, device, job.model.spec, job.base_name.empty());
  job.frozen = frozen_encodings(job.model, options.dtype, job.settings.lora > 0);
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

  const std::string objective = has_flag("objective") ? options.settings.at("objective") : file.objective;

  TrainingJob job = options.model.empty()
                        ? job_from_scratch(options)
                        : fine_tuning_job(options, has_flag("lora") || file.has_lora, objective);
  if (has_flag("steps")) job.settings.epochs = 0;
  job.chat_template = options.chat_template;
  job.rewards = options.rewards;
  job.data = options.data;
  job.data.output_folder = options.output_dir;
  job.folder = options.output_dir;
  assign_flags(options, job.settings);
  settle_objective(options, job);
  return job;
}

}  // namespace

TrainingJob custom_job(const TrainOptions& options, const DeviceInfo& device) {
  TrainingJob job = fine_tuning_job(options, options.settings.contains("lora"), "custom");
  assign_flags(options, job.settings);
  settle_precision(options.device, device, job);
  return job;
}

std::optional<TrainingOutcome> train(const TrainOptions& options, const Ranks& ranks, StopRequests& stops) {
  TrainingJob job = leader_first(ranks, [&] { return read_job(options); });
  settle_distillation(job, ranks);
  const RankDevice device = open_device(options.device, ranks);
  settle_precision(options.device, device.backend->info(), job);
  const RankContext rank{*device.backend, ranks, device.communicator.get(), device.sharers};
  if (ranks.leads()) return run_training(rank, std::move(job), stops);
  DataParallel(rank, job).follow();
  return std::nullopt;
}

}  // namespace tonic
