#pragma once

// A training run's folder:
//
//   run.json                what defines the run
//   step-000500/            a checkpoint
//   step-000600.damaged/    one that failed its checks, and is left for the user to remove
//   latest                  a link to the newest checkpoint
//   best                    a link to the one with the lowest held-out loss
//
// RunLog writes the rest.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "train/run/definition.h"

namespace tonic {

class RunFolder {
 public:
  static constexpr const char* kRunFile = "run.json";

  // Creates the folder if need be, locks it against other processes, and checks what it holds. Refuses one
  // that holds other files, or checkpoints of which none is sound.
  explicit RunFolder(Path path);
  RunFolder(const RunFolder&) = delete;
  ~RunFolder();

  // The newest checkpoint that was sound when the folder was opened.
  const std::optional<Path>& resume_point() const { return resume_point_; }

  // Lines for the user on the damage that was found, and on what begin() does about it.
  const std::vector<std::string>& repairs() const { return repairs_; }

  // What is stored of the run. begin() stores any change.
  RunDefinition& stored() { return stored_; }

  // Throws if the folder holds a run whose definition differs in any of these fields.
  void require_same(const Json& definition) const;

  // Throws unless the disk has room for the checkpoints, each of `bytes`, that the steps after `step` can
  // leave on it at one time.
  void require_room(const Settings& settings, int64_t step, int64_t bytes, bool has_held_out) const;

  // Makes this the folder of the run so defined. `facts` are stored beside the definition. Before this call,
  // nothing changes but that what a kill left half written is removed.
  void begin(const Json& definition, const Json& facts);

  // If the disk lacks `bytes`, removes now what tidy() would remove after the next save, but neither the
  // newest checkpoint nor the best so far.
  void make_room(int64_t bytes, int64_t keep);

  // Has `write` fill a new checkpoint.
  void save(int64_t step, const std::function<void(const Path&)>& write);

  // Points `latest` and `best` at their checkpoints, and removes all but the best and the newest `keep`. A
  // kill may have come between a save and this.
  void tidy(int64_t keep, int64_t best_step);

 private:
  // Holds a folder's advisory lock, which ends with the process however that ends.
  class Lock {
   public:
    explicit Lock(const Path& folder);
    Lock(const Lock&) = delete;
    ~Lock();

   private:
    int descriptor_;
  };

  void find_resume_point();
  void read_definition();

  std::vector<int64_t> saved_steps() const;      // Oldest first.
  std::vector<int64_t> removable_steps() const;  // Those of them that `--keep` counts.
  Path checkpoint_at(int64_t step) const;
  void prune(int64_t keep);
  void link(const char* name, int64_t step) const;

  Path path_;
  bool is_new_;
  Lock lock_;
  RunDefinition stored_;
  std::optional<Path> resume_point_;
  int64_t best_step_ = 0;
  std::vector<int64_t> damaged_steps_;
  std::vector<std::string> repairs_;
};

// Whether a model's folder is a checkpoint of a run that has steps left to take, and so may yet remove it.
bool belongs_to_unfinished_run(const Path& model);

}  // namespace tonic
