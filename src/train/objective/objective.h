#pragma once

// What a run learns, and from which data. The run itself keeps the folder, the schedule and the log.

#include <memory>
#include <span>
#include <string>

#include "core/error.h"
#include "data/example_set.h"
#include "train/report/progress.h"
#include "train/report/step_record.h"
#include "train/run/data_parallel.h"

namespace tonic {

// Trouble outside the trainer, such as a broken record or a failed reward. The weights are still those of the
// last whole step, so the run saves them before it stops.
struct Setback : Error {
  using Error::Error;
};

// What a run must know of its data. A row is what --batch-size counts.
struct DataOutline {
  std::string fingerprint;
  std::span<const SourceInfo> sources;  // These follow the tokens that are served.
  std::span<const SourceInfo> eval_sources;
  bool has_chats = false;
  bool has_held_out = false;

  int64_t rows_per_epoch = 0;
  double rows_in_epochs = 0;  // Those that the settings ask for.
  int64_t sequences_per_row = 1;
  int64_t longest_sequence = 0;

  FirstWindows memory;  // Of a TokenStream.
  double unigram_entropy = 0;
};

// The outline of a set, of which each item makes `rows` rows.
template <class Item>
DataOutline outline_of(const ExampleSet<Item>& set, const Settings& settings, int64_t rows) {
  const int64_t rows_per_epoch = rows * std::ssize(set.trained());
  return {.fingerprint = set.fingerprint(),
          .sources = set.sources(),
          .eval_sources = set.eval_sources(),
          .has_chats = set.has_chats(),
          .has_held_out = !set.held_out().empty(),
          .rows_per_epoch = rows_per_epoch,
          .rows_in_epochs = settings.epochs * static_cast<double>(rows_per_epoch)};
}

class Objective {
 public:
  // Reads the data, and settles those of the job's settings that follow from it. Both outlive the result.
  static std::unique_ptr<Objective> open(TrainingJob& job, DataParallel& replicas);

  virtual ~Objective() = default;

  const DataOutline& data() const { return data_; }

  // Goes to where position() was.
  virtual void seek(const Json& position) = 0;

  // Called once the trainers have been planned, and once they have their weights.
  virtual void prepare() {}
  virtual void start() {}

  // Takes the step that the record names, after `earlier_updates` that were not skipped. It fills in the
  // loss, the gradient norm, the sources' tokens and its own measures, and returns how many tokens the step
  // had.
  virtual int64_t take_step(StepRecord& record, int64_t earlier_updates) = 0;

  // In the data after the last whole step, as JSON.
  virtual std::string position() const = 0;

  // Adds held-out results and samples to the record. It changes nothing of the run.
  virtual void evaluate(StepRecord& record, Progress& progress) = 0;

 protected:
  Objective(TrainingJob& job, DataParallel& replicas) : job_(job), replicas_(replicas) {}

  StreamOptions stream_options(int64_t seq_len) const;
  const Tokenizer& tokenizer() const;  // Throws if the model has none.
  std::vector<int64_t> source_tokens() const;

  TrainingJob& job_;
  Settings& settings_ = job_.settings;
  DataParallel& replicas_;
  DataOutline data_;
};

}  // namespace tonic
