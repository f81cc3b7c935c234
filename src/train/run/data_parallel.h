#pragma once

#include <memory>
#include <optional>

#include "data/token_stream.h"
#include "engine/model_runner.h"
#include "parallel/ranks.h"
#include "train/run/job.h"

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

  // Plans steps that fit every rank, as fit_trainer() does for one, for the leader's chat tokens.
  void fit(int64_t batch_size, int64_t seq_len, int64_t micro_batch_hint, int64_t data_bytes = 0);

  // As longest_fitting_sequence(), for this rank.
  int64_t longest_sequence(int64_t batch_size, int64_t most, int64_t data_bytes) const;

  // Allocates the trainers and loads them: from a checkpoint, or with what the job starts from.
  void start(const std::optional<Path>& checkpoint);

  // As a Trainer's. Each row goes to one rank.
  void stage(const std::vector<Row>& rows);
  void launch(const AdamControls& controls);
  StepResult collect();

  Score score(std::span<const Excerpt> excerpts);

  // Calls use(runner) with an engine on the present weights.
  void with_runner(const EngineOptions& options, const std::function<void(Runner&)>& use);

  // A StateReader of whole tensors.
  void read(Slot slot, int index, int64_t first_row, int64_t rows, float* values);

  // Returns when the leader calls dismiss().
  void follow();
  void dismiss();

 private:
  enum class Command : uint8_t { fit, start, stage, launch, collect, score, generate, read, dismiss };

  template <class... Fields>
  void broadcast(Command what, const Fields&... fields) const {
    if (ranks_.leads()) ranks_.broadcast(Parcel::of(what, fields...));
  }

  Settings own_share(int64_t batch_size, int64_t seq_len) const;
  std::vector<Row> scatter_rows(std::vector<std::vector<Row>> shards, OwnedRows& received) const;
  void stage_shard(std::vector<std::vector<Row>> shards, int64_t targets);
  Score score_shard(std::vector<std::vector<Row>> shards);

  Backend& backend_;
  Ranks ranks_;
  TrainingJob& job_;
  Method method_;
  std::unique_ptr<Trainer> trainer_;
  OwnedRows staged_;  // A follower's.
};

}  // namespace tonic
