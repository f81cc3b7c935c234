#include "train/step/trainer.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "model/token_rows.h"
#include "program/overwriting.h"
#include "train/step/exchanges.h"

namespace tonic {
namespace {

// Held-out batches are kept small, since the last of them is mostly padding.
int64_t scoring_rows(const StepPlan& plan) {
  return std::clamp<int64_t>(8192, plan.seq_len, plan.pass_tokens());
}

// Samples may run on past the end of a short training sequence.
int64_t context_of(const ModelSpec& spec, const StepPlan& plan) {
  return std::max(plan.seq_len, std::min<int64_t>(spec.usual_context(), 2048));
}

// Follows an update with what brings its results to wherever the forward pass reads them.
Program distributing_weights(const Model& model, Program update) {
  return placing_token_rows(model, sharing_updates(model, std::move(update)));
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
      model_(backend, spec, method.format(context_of(spec, plan), plan.zero)),
      pool_(backend),
      optimizer_(pool_, model_, method.muon_momentum, method.state),
      fp8_(method.dtype == DType::fp8 ? std::make_unique<Fp8Training>(pool_, model_) : nullptr),
      batch_(pool_, model_, round_up(plan.pass_tokens(), fp8_ ? kFp8Side : 1)),
      head_(loss_head(method.z_loss)),
      loss_scale_(pool_.add(DType::f32, 1, 1)),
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
      scorer_(pool_, model_, scoring_rows(plan)) {
  if (method.ranks != nullptr && plan.zero < 2 && plan.passes() > 1)
    local_pass_.emplace(backend, gradient_pass_program(optimizer_.gradients()));
  for (const Executable* executable : executables())
    arena_bytes_ = std::max(arena_bytes_, executable->arena_bytes());
}

std::vector<Executable*> Trainer::executables() {
  std::vector all = {&counting_pass_, &route_sum_,      &gradient_pass_,
                     &update_,        &weight_sharing_, &scorer_.executable()};
  if (local_pass_) all.push_back(&*local_pass_);
  return all;
}

LossHead Trainer::loss_head(float z_loss) {
  LossHead head = batch_.head();
  head.z_loss = z_loss;
  if (plan_.passes() > 1 && balances_experts(model_)) {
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

Program Trainer::gradient_pass_program(std::span<const Tensor> gradients) const {
  Program program =
      gradient_program(model_, batch_.inputs(), head_, loss_scale_, gradients, plan_.recompute, fp8_.get());
  const Tensor sums = results_.slice(0, batch_.rows());
  program.emit(Add{sums, head_.logprobs, sums});
  const bool is_whole_step = plan_.passes() == 1 && model_.format().sharding.ranks == nullptr;
  return is_whole_step ? overwriting_gradients(std::move(program)) : program;
}

void Trainer::allocate() {
  model_.allocate();
  pool_.allocate();
  arena_ = backend_.allocate(arena_bytes_);
  for (Executable* executable : executables()) executable->bind(arena_.get());
  gradient_pass_.capture();
  if (local_pass_) local_pass_->capture();
  update_.capture();
  host_results_.resize(results_.rows);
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
