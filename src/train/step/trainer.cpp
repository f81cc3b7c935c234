#include "train/step/trainer.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "model/adapter/token_rows.h"
#include "program/overwriting.h"
#include "train/step/exchanges.h"

namespace tonic {
namespace {

int64_t training_rows(const StepPlan& plan, const Method& method) {
  return round_up(method.sharing.rows_for(plan.pass_tokens(), plan.seq_len),
                  method.dtype == DType::fp8 ? kFp8Side : 1);
}

// Held-out batches are kept small, since the last of them is mostly padding.
int64_t scoring_rows(const StepPlan& plan, const Method& method) {
  return method.sharing.rows_for(std::clamp<int64_t>(8192, plan.seq_len, plan.pass_tokens()), plan.seq_len);
}

// Samples may run on past the end of a short training sequence.
int64_t context_of(const ModelSpec& spec, const StepPlan& plan) {
  return std::max(plan.seq_len, std::min<int64_t>(spec.usual_context(), 2048));
}

// Follows an update with what brings its results to wherever the forward pass reads them.
Program distributing_weights(const Model& model, Program update) {
  return placing_token_rows(model, sharing_updates(model, std::move(update)));
}

std::unique_ptr<Model> teacher_for(const Model& student, const std::optional<Teacher>& teacher,
                                   const StepPlan& plan) {
  if (!teacher) return nullptr;
  const ModelFormat format{.activations = student.format().activations,
                           .encodings = teacher->encodings,
                           .context = context_of(teacher->spec, plan)};
  return std::make_unique<Model>(student.backend(), teacher->spec, format);
}

// Of a sequence's recurrent layers, if it has any: their state, and a snapshot from which others can start.
int64_t recurrent_bytes(const CacheLayout& layout) { return 2 * layout.slot_bytes(); }

// A step's sequences all run at once if their cache fits. Otherwise some wait, which changes no reply.
EngineOptions engine_for(const Model& model, const StepPlan& plan) {
  const bool on_host = model.backend().info().is_host;
  const CacheLayout layout(model);
  const auto fitting = [](int64_t room, int64_t each) { return room / std::max<int64_t>(each, 1); };
  const int64_t sequences = std::clamp<int64_t>(fitting(plan.cache_bytes / 2, recurrent_bytes(layout)), 1,
                                                std::min<int64_t>(plan.batch_size, on_host ? 128 : 512));
  const int64_t length = round_up(plan.seq_len + 1, kPageTokens);
  const int64_t tokens =
      fitting(plan.cache_bytes - sequences * recurrent_bytes(layout), layout.token_bytes());
  return {.max_sequences = sequences,
          .step_tokens = on_host ? 512 : 4096,
          .cache_tokens = std::clamp(tokens, length, sequences * length),
          .gpu_memory_utilization = 1,  // The plan has a margin of its own.
          .drafts_on_host = true};
}

// An engine plans its own activations as it is built, so they are estimated here: a step's logits in f32, and
// one layer's values, which come to about 16 hidden states.
int64_t engine_bytes(const Model& model, const EngineOptions& options) {
  const ModelSpec& spec = model.spec();
  const CacheLayout layout(model);
  return checked_sum(
      {checked_product({options.cache_tokens, layout.token_bytes()}),
       checked_product({options.max_sequences, recurrent_bytes(layout)}),
       checked_product({std::max<int64_t>(options.max_sequences, 256), spec.vocabulary, 4}),
       checked_product({options.step_tokens, 16 * spec.hidden, size_of(model.format().activations)})});
}

}  // namespace

int64_t trained_targets(std::span<const Row> rows) {
  int64_t targets = 0;
  for (const Row& row : rows) {
    for (const Excerpt& excerpt : row) targets += excerpt.trained();
  }
  return targets;
}

Trainer::Trainer(Backend& backend, const ModelSpec& spec, const Method& method, const StepPlan& plan)
    : backend_(backend),
      plan_(plan),
      weighs_targets_(method.weighs_targets),
      model_(backend, spec, method.format(context_of(spec, plan), plan.zero)),
      teacher_(teacher_for(model_, method.teacher, plan)),
      pool_(backend),
      optimizer_(pool_, model_, method.muon_momentum, method.state),
      fp8_(method.dtype == DType::fp8 ? std::make_unique<Fp8Training>(pool_, model_) : nullptr),
      batch_(pool_, model_, training_rows(plan, method), loss_settings(method), method.sharing),
      head_(loss_head()),
      loss_scale_(pool_.add(DType::f32, weighs_targets_ ? batch_.rows() : 1, 1)),
      results_(pool_.add(DType::f32, batch_.rows() + 1, 1)),
      counting_pass_(backend, head_.route_counts
                                  ? route_counting_program(model_, batch_.inputs(), head_, fp8_.get())
                                  : Program()),
      route_sum_(backend, route_sum_program()),
      gradient_pass_(backend, summing_gradients(model_, optimizer_.gradients(), optimizer_.dtype(),
                                                std::bind_front(&Trainer::gradient_pass_program, this))),
      update_(backend,
              distributing_weights(model_, optimizer_.update_program(results_.slice(batch_.rows(), 1)))),
      weight_sharing_(backend, distributing_weights(model_, Program())),
      swap_(backend, method.keeps_reference ? swap_program() : Program()),
      scorer_(pool_, model_, scoring_rows(plan, method), loss_settings(method), method.sharing) {
  if (method.samples) engine_options_ = engine_for(sampled_model(), plan);
  if (method.ranks != nullptr && plan.zero < 2 && (plan.passes() > 1 || weighs_targets_))
    local_pass_.emplace(backend, gradient_pass_program(optimizer_.gradients()));
  for (const Executable* executable : executables())
    arena_bytes_ = std::max(arena_bytes_, executable->arena_bytes());
}

std::vector<Executable*> Trainer::executables() {
  std::vector all = {&counting_pass_,  &route_sum_, &gradient_pass_,      &update_,
                     &weight_sharing_, &swap_,      &scorer_.executable()};
  if (local_pass_) all.push_back(&*local_pass_);
  if (teacher_) all.insert(all.end(), {batch_.teacher_pass(), scorer_.teacher_pass()});
  return all;
}

int64_t Trainer::bytes() const {
  return checked_sum({model_.bytes(), pool_.bytes(), arena_bytes_, teacher_ ? teacher_->bytes() : 0,
                      engine_options_ ? engine_bytes(sampled_model(), *engine_options_) : 0});
}

LossHead Trainer::loss_settings(const Method& method) const {
  return {.z_loss = method.z_loss,
          .temperature = method.temperature,
          .teacher = {teacher_.get(), method.teacher ? method.teacher->beta : 0},
          .balances = !method.weighs_targets};
}

LossHead Trainer::loss_head() {
  LossHead head = batch_.head();
  if (plan_.passes() > 1 && head.balances && balances_experts(model_)) {
    const Parameter& routed = *std::ranges::find_if(model_.parameters(), &Parameter::routed);
    head.route_counts = pool_.add(DType::i32, 1, routed.experts);
  }
  return head;
}

Program Trainer::route_sum_program() const {
  Program program;
  if (head_.route_counts) emit_route_sum(program, model_, head_.route_counts);
  return program;
}

// A rank keeps the reference's values of the rows that it owns.
Program Trainer::swap_program() {
  Program program;
  for (int index = 0; index < std::ssize(model_.trained()); ++index) {
    const Tensor own = model_.owned_values(index);
    if (!own) continue;
    const Tensor kept = pool_.add(own.dtype, own.rows, own.cols);
    const Tensor spare = program.emit(Convert{own, program.temporary_like(own)}).out;
    program.emit(Convert{kept, own});
    program.emit(Convert{spare, kept});
  }
  return program;
}

Program Trainer::gradient_pass_program(std::span<const Tensor> gradients) const {
  Program program =
      gradient_program(model_, batch_.inputs(), head_, loss_scale_, gradients, plan_.recompute, fp8_.get());
  if (weighs_targets_) return program;
  const Tensor sums = results_.slice(0, batch_.rows());
  program.emit(Add{sums, head_.logprobs, sums});
  const bool is_whole_step = plan_.passes() == 1 && model_.format().sharding.ranks == nullptr;
  return is_whole_step ? overwriting_gradients(std::move(program)) : program;
}

void Trainer::allocate() {
  model_.allocate();
  if (teacher_) teacher_->allocate();
  pool_.allocate();
  arena_ = backend_.allocate(arena_bytes_);
  for (Executable* executable : executables()) executable->bind(arena_.get());
  gradient_pass_.capture();
  if (local_pass_) local_pass_->capture();
  update_.capture();
  host_results_.resize(results_.rows);
  if (engine_options_) engine_ = std::make_unique<ModelRunner>(sampled_model(), *engine_options_);
}

void Trainer::stage(std::vector<Row> rows, int64_t targets) {
  staged_ = std::move(rows);
  staged_targets_ = targets;
  require(staged_targets_ > 0, "a training step needs at least one target");
  const float scale = 1 / static_cast<float>(staged_targets_);
  backend_.upload(loss_scale_, &scale);
  upload_micro_batch(0);
}

void Trainer::upload_micro_batch(int64_t first_row) {
  excerpts_.clear();
  const int64_t end = std::min(first_row + plan_.micro_batch, std::ssize(staged_));
  for (int64_t row = first_row; row < end; ++row) {
    excerpts_.insert(excerpts_.end(), staged_[row].begin(), staged_[row].end());
  }
  batch_.upload(excerpts_);
  uploaded_row_ = first_row;
}

void Trainer::run_on_each_micro_batch(const Executable& earlier, const Executable& last) {
  for (int64_t first_row = 0; first_row < std::ssize(staged_); first_row += plan_.micro_batch) {
    if (first_row != uploaded_row_) upload_micro_batch(first_row);
    (first_row + plan_.micro_batch < std::ssize(staged_) ? earlier : last).run();
  }
}

void Trainer::launch(const AdamControls& controls) {
  launched_targets_ = staged_targets_;
  std::ranges::fill(host_results_, 0.0F);
  backend_.upload(results_, host_results_.data());
  optimizer_.set_controls(controls);
  if (head_.route_counts) {
    backend_.upload(head_.route_counts, std::vector<int32_t>(head_.route_counts.cols).data());
    run_on_each_micro_batch(counting_pass_, counting_pass_);
    route_sum_.run();
  }
  run_on_each_micro_batch(local_pass_ ? *local_pass_ : gradient_pass_, gradient_pass_);
  update_.run();
}

StepResult Trainer::collect() {
  backend_.download(results_, host_results_.data());
  const double logprob = std::accumulate(host_results_.begin(), host_results_.end() - 1, 0.0);
  return {.targets = launched_targets_,
          .loss = -logprob / static_cast<double>(launched_targets_),
          .gradient_norm = host_results_.back()};
}

std::vector<TargetScore> Trainer::accumulate(std::span<const Excerpt> batch, std::span<const float> weights,
                                             bool is_last) {
  batch_.upload(batch);
  batch_.upload_weights(loss_scale_, weights);
  (local_pass_ && !is_last ? *local_pass_ : gradient_pass_).run();
  return batch_.download_scores();
}

float Trainer::update(const AdamControls& controls) {
  optimizer_.set_controls(controls);
  update_.run();
  float gradient_norm = 0;
  backend_.download(results_.slice(batch_.rows(), 1), &gradient_norm);
  return gradient_norm;
}

void Trainer::swap_reference() {
  swap_.run();
  weight_sharing_.run();
}

RowReader initial_weights(const Model& model, uint64_t seed) {
  const auto threads = std::make_shared<ThreadPool>(usable_cores());
  return [&model, seed, threads](int index, int64_t first_row, int64_t rows, float* values) {
    const TrainedTensor& tensor = model.trained()[index];
    const Parameter& parameter = model.parameters()[tensor.parameter];
    threads->for_each(rows, [&](int64_t row, int /*worker*/) {
      float* target = values + row * tensor.cols;
      if (tensor.kind == TrainedTensor::whole) return initial_row(parameter, seed, first_row + row, target);
      initial_row(*model.format().lora, parameter, tensor, seed, first_row + row, target);
    });
  };
}

}  // namespace tonic
