#pragma once

// A training run's folder:
//
//   run.json        what defines the run
//   step-000500/    a checkpoint
//   latest          a link to the newest checkpoint
//   best            a link to the one with the lowest held-out loss
//
// RunLog writes the rest.

#include <functional>
#include <optional>
#include <vector>

#include "core/json.h"

namespace tonic {

class RunFolder {
 public:
  static constexpr int kVersion = 2;
  static constexpr const char* kRunFile = "run.json";

  // Creates the folder if need be, and locks it against other processes. Refuses one that holds other files.
  explicit RunFolder(Path path);
  RunFolder(const RunFolder&) = delete;
  ~RunFolder();

  // A checkpoint has its name only once it is whole, so the newest can always be trusted.
  std::optional<Path> newest_checkpoint() const;

  // Throws if the folder holds a run whose definition differs in any of these fields.
  void require_same(const Json& definition) const;

  // Makes this the folder of the run so defined. `facts` are stored beside the definition. Nothing is written
  // or removed before this call.
  void begin(const Json& definition, const Json& facts);

  // Has `write` fill a new checkpoint.
  void save(int64_t step, const std::function<void(const Path&)>& write);

  // Points `latest` and `best` at their checkpoints. A kill may have come between a save and this.
  void update_links(int64_t best_step);

  // Removes all checkpoints but the best and the newest `keep`.
  void prune(int64_t keep, int64_t best_step);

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

  std::vector<Path> checkpoints() const;  // Oldest first.
  Path checkpoint_at(int64_t step) const;
  void link(const char* name, const Path& checkpoint) const;

  Path path_;
  bool is_new_;
  Lock lock_;
};

// Whether a model's folder is a checkpoint of a run that has steps left to take, and so may yet remove it.
bool belongs_to_unfinished_run(const Path& model);

// Reads a file of a run, and refuses one of another version.
Json read_versioned(const Path& file);

}  // namespace tonic
