#include "train/trainer.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace tonic {
namespace {

// Held-out batches are kept small, since the last of them is mostly padding.
int64_t scoring_rows(const StepPlan& plan) {
  return std::clamp<int64_t>(8192, plan.seq_len, plan.pass_tokens());
}

// Past this, a larger micro-batch costs memory and gains no speed.
int64_t most_pass_tokens(const Backend& backend) { return backend.info().is_host ? 4096 : 131072; }

// The smallest micro-batch that takes no more passes than `limit` does.
int64_t balanced(int64_t batch_size, int64_t limit) {
  return ceil_div(batch_size, ceil_div(batch_size, limit));
}

// Weights, masters, gradients and two moments.
int64_t state_bytes(const ModelSpec& spec, DType dtype) {
  return checked_product({ParameterTable(spec).count(), dtype == DType::f32 ? 16 : 18});
}

}  // namespace

Trainer::Trainer(Backend& backend, const ModelSpec& spec, DType dtype, const StepPlan& plan)
    : backend_(backend),
      plan_(plan),
      model_(backend, spec, {.activations = dtype, .trainable = true, .context = plan.seq_len}),
      pool_(backend),
      optimizer_(pool_, model_),
      batch_(pool_, model_, plan.pass_tokens()),
      loss_scale_(pool_.add(DType::f32, 1, 1)),
      results_(pool_.add(DType::f32, batch_.rows() + 1, 1)),
      gradient_pass_(backend, gradient_pass_program()),
      update_(backend, optimizer_.update_program(results_.slice(batch_.rows(), 1))),
      scorer_(pool_, model_, plan.seq_len, scoring_rows(plan)),
      arena_bytes_(std::max(
          {gradient_pass_.arena_bytes(), update_.arena_bytes(), scorer_.executable().arena_bytes()})) {}

Program Trainer::gradient_pass_program() const {
  Program program = gradient_program(model_, batch_.inputs(), batch_.head(), loss_scale_,
                                     optimizer_.gradients(), plan_.recompute);
  const Tensor sums = results_.slice(0, batch_.rows());
  program.emit(Add{sums, batch_.head().logprobs, sums});
  return program;
}

void Trainer::allocate() {
  model_.allocate();
  pool_.allocate();
  arena_ = backend_.allocate(arena_bytes_);
  scorer_.executable().bind(arena_.get());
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
    for (const Excerpt& excerpt : row) staged_targets_ += std::ssize(excerpt.targets);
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
}

void Trainer::launch(const AdamControls& controls) {
  launched_targets_ = staged_targets_;
  std::ranges::fill(host_results_, 0.0F);
  backend_.upload(results_, host_results_.data());
  optimizer_.set_controls(controls);
  for (int64_t first_row = 0; first_row < std::ssize(staged_); first_row += plan_.micro_batch) {
    if (first_row > 0) upload_micro_batch(first_row);
    gradient_pass_.run();
  }
  update_.run();
}

StepResult Trainer::collect() {
  backend_.download(results_, host_results_.data());
  const double logprob = std::accumulate(host_results_.begin(), host_results_.end() - 1, 0.0);
  return {.targets = launched_targets_,
          .loss = -logprob / static_cast<double>(launched_targets_),
          .gradient_norm = host_results_.back()};
}

void require_step_size(int64_t sequences, int64_t seq_len) {
  constexpr int64_t kMaxTokens = int64_t{1} << 27;
  require(sequences * seq_len <= kMaxTokens, "{} sequences of {} are over the limit of {} tokens a step",
          sequences, seq_len, kMaxTokens);
}

std::unique_ptr<Trainer> fit_trainer(Backend& backend, const ModelSpec& spec, DType dtype,
                                     const Settings& settings, int64_t micro_batch_hint) {
  require(settings.seq_len <= spec.context, "a sequence length of {} is past the model's context of {}",
          settings.seq_len, spec.context);
  require_step_size(settings.batch_size, settings.seq_len);

  // The rest is left for the data, the libraries and whatever else is running.
  const int64_t available = backend.free_bytes() / 100 * (backend.info().is_host ? 85 : 95);
  require(state_bytes(spec, dtype) <= available,
          "training {} parameters needs {} of memory for the weights and the optimizer alone, but the {} "
          "device has {} to "
          "spare: choose a smaller model",
          format_count(ParameterTable(spec).count()), format_bytes(state_bytes(spec, dtype)),
          backend.info().kind, format_bytes(available));

  const bool is_fixed = settings.micro_batch != Settings::kAutomatic;
  int64_t largest = balanced(settings.batch_size, ceil_div(most_pass_tokens(backend), settings.seq_len));
  if (is_fixed || micro_batch_hint > 0) {
    largest = std::min(is_fixed ? settings.micro_batch : micro_batch_hint, settings.batch_size);
  }

  std::unique_ptr<Trainer> trainer;
  for (const Recompute recompute : {Recompute::none, Recompute::full}) {
    if (settings.recompute == (recompute == Recompute::none ? "full" : "none")) continue;
    StepPlan plan{settings.batch_size, settings.seq_len, largest, recompute};
    while (true) {
      trainer = std::make_unique<Trainer>(backend, spec, dtype, plan);
      const int64_t excess = trainer->bytes() - available;
      if (excess <= 0) return trainer;
      if (is_fixed || plan.micro_batch == 1) break;

      // Activations shrink in proportion at best, so no micro-batch in between can fit.
      const int64_t fewer = ceil_div(excess, ceil_div(trainer->activation_bytes(), plan.micro_batch));
      plan.micro_batch = balanced(plan.batch_size, std::max<int64_t>(plan.micro_batch - fewer, 1));
    }
  }
  fail("training on {} x {} tokens at a time needs {} of memory, but the {} device has {} to spare: {}",
       trainer->plan().micro_batch, settings.seq_len, format_bytes(trainer->bytes()), backend.info().kind,
       format_bytes(available),
       is_fixed                       ? "lower --micro-batch"
       : settings.recompute == "none" ? "allow --recompute, or shorten the sequences"
                                      : "shorten the sequences, or choose a smaller model");
}

RowReader initial_weights(const ModelSpec& spec, uint64_t seed) {
  return [table = ParameterTable(spec), seed](int index, int64_t first_row, int64_t rows, float* values) {
    for (int64_t row = 0; row < rows; ++row) {
      initial_row(table[index], seed, first_row + row, values + row * table[index].cols);
    }
  };
}

}  // namespace tonic
