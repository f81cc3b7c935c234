#pragma once

#include <memory>
#include <optional>

#include "data/token_stream.h"
#include "engine/model_runner.h"
#include "parallel/ranks.h"
#include "train/run/job.h"
#include "train/step/rollout.h"

namespace tonic {

// Where a rank trains.
struct RankContext {
  Backend& backend;
  Ranks ranks{};
  Communicator* communicator = nullptr;
  int sharers = 1;  // The ranks that use this device's memory.
};

// A Trainer on every rank, driven as one. The leading rank calls these functions. Each sends the others, who
// are in follow(), the command to make the same call.
class DataParallel {
 public:
  // The job outlives it.
  DataParallel(const RankContext& rank, TrainingJob& job);

  int size() const { return ranks_.size(); }

  // This rank's, once there has been a fit(). Its plan has one rank's share of the batch.
  const Trainer& trainer() const { return *trainer_; }

  // Plans steps that fit every rank, as fit_trainer() does for one, for the leader's chat tokens and prompts.
  void fit(int64_t batch_size, int64_t seq_len, int64_t micro_batch_hint, int64_t data_bytes = 0);

  // As much of that length as the context and this rank's memory allow.
  int64_t fitting_length(int64_t wanted, int64_t data_bytes) const;

  // Allocates the trainers and loads them: from a checkpoint, or with what the job starts from.
  void start(const std::optional<Path>& checkpoint);

  // As a Trainer's. Each row goes to one rank.
  void stage(const std::vector<Row>& rows);
  void launch(const AdamControls& controls);
  StepResult collect();

  // As a Trainer's, on any number of excerpts. Several ranks accumulate at most once before each update.
  PerTarget<TargetScore> accumulate(std::span<const Excerpt> excerpts, const PerTarget<float>& weights);
  float update(const AdamControls& controls);

  PerTarget<TargetScore> score_targets(std::span<const Excerpt> excerpts);
  PerTarget<TargetScore> score_reference(std::span<const Excerpt> excerpts);
  Score score(std::span<const Excerpt> excerpts) { return total_score(score_targets(excerpts)); }

  // On the trainers' engines. Of a request, only the prompt, the limit, the sampling and the stop tokens
  // reach the other ranks. `on_end` must not throw.
  std::vector<Rollout> sample(std::span<const Request> requests, const RolloutSink& on_end = {});

  // Calls use(runner) with an engine on the present weights.
  void with_runner(const EngineOptions& options, const std::function<void(Runner&)>& use);

  // A StateReader of whole tensors.
  void read(Slot slot, int index, int64_t first_row, int64_t rows, float* values);

  // Returns when the leader calls dismiss().
  void follow();
  void dismiss();

 private:
  enum class Command : uint8_t {
    fit,
    start,
    stage,
    launch,
    collect,
    pass,
    update,
    swap,
    sample,
    generate,
    read,
    dismiss
  };
  enum class Pass : uint8_t { scoring, gradient, last_gradient };

  template <class... Fields>
  void broadcast(Command what, const Fields&... fields) const {
    if (ranks_.leads()) ranks_.broadcast(Parcel::of(what, fields...));
  }

  Settings own_share(int64_t batch_size, int64_t seq_len) const;
  std::vector<Row> scatter_rows(std::vector<std::vector<Row>> shards, OwnedRows& received) const;
  void stage_shard(std::vector<std::vector<Row>> shards, int64_t targets);
  PerTarget<TargetScore> run_passes(std::span<const Excerpt> excerpts, const PerTarget<float>* weights);
  std::vector<TargetScore> run_pass(Pass pass, std::vector<std::vector<Row>> shards,
                                    std::vector<Parcel> weights);
  void swap_reference();

  // All the ranks' values end to end, for the leader.
  template <class Value>
  std::vector<Value> concatenated(const std::vector<Value>& own) const;

  Backend& backend_;
  Ranks ranks_;
  TrainingJob& job_;
  Method method_;
  std::unique_ptr<Trainer> trainer_;
  OwnedRows staged_;  // A follower's.
};

}  // namespace tonic
