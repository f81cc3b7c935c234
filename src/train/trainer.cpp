#include "train/trainer.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "program/overwriting.h"

namespace tonic {
namespace {

// Held-out batches are kept small, since the last of them is mostly padding.
int64_t scoring_rows(const StepPlan& plan) {
  return std::clamp<int64_t>(8192, plan.seq_len, plan.pass_tokens());
}

// Samples may run on past the end of a short training sequence.
int64_t context_of(const ModelSpec& spec, const StepPlan& plan) {
  return std::min(spec.context, std::max<int64_t>(plan.seq_len, 2048));
}

}  // namespace

Trainer::Trainer(Backend& backend, const ModelSpec& spec, const Method& method, const StepPlan& plan)
    : backend_(backend),
      plan_(plan),
      model_(backend, spec,
             {.activations = method.activations(),
              .trainable = true,
              .context = context_of(spec, plan),
              .lora = method.lora}),
      pool_(backend),
      optimizer_(pool_, model_, method.muon_momentum, method.state),
      fp8_(method.dtype == DType::fp8 ? std::make_unique<Fp8Projections>(pool_, model_) : nullptr),
      batch_(pool_, model_, round_up(plan.pass_tokens(), fp8_ ? kFp8Side : 1)),
      head_(loss_head(method.z_loss)),
      loss_scale_(pool_.add(DType::f32, 1, 1)),
      results_(pool_.add(DType::f32, batch_.rows() + 1, 1)),
      counting_pass_(backend, head_.route_counts
                                  ? route_counting_program(model_, batch_.inputs(), head_, fp8_.get())
                                  : Program()),
      gradient_pass_(backend, gradient_pass_program()),
      update_(backend, optimizer_.update_program(results_.slice(batch_.rows(), 1))),
      scorer_(pool_, model_, scoring_rows(plan)),
      arena_bytes_(std::max({counting_pass_.arena_bytes(), gradient_pass_.arena_bytes(),
                             update_.arena_bytes(), scorer_.executable().arena_bytes()})) {}

LossHead Trainer::loss_head(float z_loss) {
  LossHead head = batch_.head();
  head.z_loss = z_loss;
  if (plan_.passes() > 1 && balances_experts(model_)) {
    const Parameter& routed = *std::ranges::find_if(model_.parameters(), &Parameter::routed);
    head.route_counts = pool_.add(DType::i32, 1, routed.experts);
  }
  return head;
}

Program Trainer::gradient_pass_program() const {
  Program program = gradient_program(model_, batch_.inputs(), head_, loss_scale_, optimizer_.gradients(),
                                     plan_.recompute, fp8_.get());
  const Tensor sums = results_.slice(0, batch_.rows());
  program.emit(Add{sums, head_.logprobs, sums});
  return plan_.passes() == 1 ? overwriting_gradients(std::move(program)) : program;
}

void Trainer::allocate() {
  model_.allocate();
  pool_.allocate();
  arena_ = backend_.allocate(arena_bytes_);
  scorer_.executable().bind(arena_.get());
  counting_pass_.bind(arena_.get());
  for (Executable* executable : {&gradient_pass_, &update_}) {
    executable->bind(arena_.get());
    executable->capture();
  }
  host_results_.resize(results_.rows);
}

void Trainer::stage(std::vector<Row> rows) {
  staged_ = std::move(rows);
  staged_targets_ = 0;
  for (const Row& row : staged_) {
    for (const Excerpt& excerpt : row) staged_targets_ += excerpt.trained();
  }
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

void Trainer::run_on_each_micro_batch(const Executable& pass) {
  for (int64_t first_row = 0; first_row < std::ssize(staged_); first_row += plan_.micro_batch) {
    if (first_row != uploaded_row_) upload_micro_batch(first_row);
    pass.run();
  }
}

void Trainer::launch(const AdamControls& controls) {
  launched_targets_ = staged_targets_;
  std::ranges::fill(host_results_, 0.0F);
  backend_.upload(results_, host_results_.data());
  optimizer_.set_controls(controls);
  if (head_.route_counts) {
    backend_.upload(head_.route_counts, std::vector<int32_t>(head_.route_counts.cols).data());
    run_on_each_micro_batch(counting_pass_);
  }
  run_on_each_micro_batch(gradient_pass_);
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
    threads->for_each(rows, [&](int64_t row, int /*worker*/) {
      initial_row(model.parameters(), tensor, seed, first_row + row, values + row * tensor.cols);
    });
  };
}

}  // namespace tonic
