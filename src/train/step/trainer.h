#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/model_runner.h"
#include "train/step/method.h"
#include "train/step/optimizer.h"
#include "train/step/scorer.h"

namespace tonic {

// How the sequences of an optimizer step go through one rank's device.
struct StepPlan {
  int64_t batch_size;
  int64_t seq_len;
  int64_t micro_batch;
  Recompute recompute = Recompute::none;
  int zero = 0;             // ZeRO's stage.
  int64_t cache_bytes = 0;  // The most that an engine's KV cache takes, unless one sequence needs more.

  int64_t passes() const { return ceil_div(batch_size, micro_batch); }
  int64_t pass_tokens() const { return micro_batch * seq_len; }

  bool operator==(const StepPlan&) const = default;
};

struct StepResult {
  int64_t targets;
  double loss;
  float gradient_norm;  // Before clipping. Unless it is finite, the weights were left alone.
};

int64_t trained_targets(std::span<const Row> rows);

// A model, its optimizer and their programs. Constructing one allocates no device memory.
class Trainer {
 public:
  Trainer(Backend& backend, const ModelSpec& spec, const Method& method, const StepPlan& plan);

  const StepPlan& plan() const { return plan_; }
  const Model& model() const { return model_; }
  Model& model() { return model_; }
  Optimizer& optimizer() { return optimizer_; }
  const Optimizer& optimizer() const { return optimizer_; }
  const LossBatch& batch() const { return batch_; }
  Scorer& scorer() { return scorer_; }
  Model* teacher() { return teacher_.get(); }  // Null if there is none.

  // For a method that samples, once allocated. It runs on the weights that are being trained, or on a
  // drafter's target.
  Runner& engine() { return *engine_; }

  const Executable& gradient_pass() const { return gradient_pass_; }
  const Executable& update_pass() const { return update_; }

  int64_t activation_bytes() const { return arena_bytes_; }
  int64_t bytes() const;

  // The optimizer's load_weights() comes next, and with LoRA the model's own weights, and any teacher's.
  void allocate();

  // Hands round the weights that each rank's optimizer has loaded.
  void share_weights() { weight_sharing_.run(); }

  // A step is stage(), launch() and collect(), of which only the last waits for the device. Staging the next
  // step before collecting this one hides the host's work behind the device's.
  //
  // The loss is the mean over all the targets of `rows`, however they fall into micro-batches. There are at
  // most batch_size rows, each of at most seq_len tokens.
  //
  // Several ranks each stage as many rows, which may be empty, and give the count of all their targets. Their
  // losses then add up to the step's.
  void stage(const std::vector<Row>& rows) { stage(rows, trained_targets(rows)); }
  void stage(std::vector<Row> rows, int64_t targets);
  void launch(const AdamControls& controls);
  StepResult collect();

  // For a method that weighs its targets, a step is any number of accumulate() and then update().
  //
  // This adds the gradient of the sum of -weight x score, with a weight for each trained target. The excerpts
  // fit in batch(). Several ranks each take as many passes, and say which is the step's
  // last.
  std::vector<TargetScore> accumulate(std::span<const Excerpt> batch, std::span<const float> weights,
                                      bool is_last);

  // Returns StepResult's gradient norm.
  float update(const AdamControls& controls);

  // Exchanges the trained weights with the reference's, so that every program runs the other model. Under
  // LoRA only the adapters move. The optimizer must wait until they have been exchanged again.
  void swap_reference();

 private:
  const Model& sampled_model() const { return model_.spec().drafter ? *teacher_ : model_; }
  LossHead loss_settings(const Method& method) const;
  LossHead loss_head();
  Program swap_program();
  Program route_sum_program() const;
  Program gradient_pass_program(std::span<const Tensor> gradients) const;
  std::vector<Executable*> executables();
  void upload_micro_batch(int64_t first_row);
  void run_on_each_micro_batch(const Executable& earlier, const Executable& last);

  Backend& backend_;
  StepPlan plan_;
  bool weighs_targets_;
  Model model_;
  std::unique_ptr<Model> teacher_;
  Pool pool_;
  Optimizer optimizer_;
  std::unique_ptr<Fp8Training> fp8_;
  LossBatch batch_;
  LossHead head_;
  Tensor loss_scale_;  // One for all the rows, or a weight for each.

  // Each row's log-probability summed over micro-batches, then the gradient norm: all that a step downloads.
  Tensor results_;

  // The balancing loss weighs each expert by its share of the whole step's routes. Where a step has several
  // micro-batches, a forward pass over them all counts those first. Otherwise these are empty.
  Executable counting_pass_;
  Executable route_sum_;

  Executable gradient_pass_;
  std::optional<Executable> local_pass_;  // For all but the last micro-batch, if they need exchange nothing.
  Executable update_;
  Executable weight_sharing_;
  Executable swap_;  // Empty without a reference.
  Scorer scorer_;
  int64_t arena_bytes_ = 0;
  DeviceMemory arena_;
  std::optional<EngineOptions> engine_options_;
  std::unique_ptr<ModelRunner> engine_;

  std::vector<Row> staged_;
  std::vector<Excerpt> excerpts_;
  std::vector<float> host_results_;
  int64_t uploaded_row_ = 0;  // The first of the micro-batch that the device has.
  int64_t staged_targets_ = 0;
  int64_t launched_targets_ = 0;
};

// Random initial values of a model's trained() tensors: of its parameters, or of new pairs.
RowReader initial_weights(const Model& model, uint64_t seed);

}  // namespace tonic
