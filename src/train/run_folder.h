#pragma once

// A training run's folder:
//
//   run.json        what defines the run
//   metrics.jsonl   a line for each step
//   step-000500/    a checkpoint
//   latest          a link to the newest checkpoint

#include <fstream>
#include <functional>
#include <optional>
#include <vector>

#include "core/json.h"

namespace tonic {

class RunFolder {
 public:
  static constexpr int kVersion = 1;

  // Creates the folder if need be, and locks it against other processes. Refuses one that holds other files.
  explicit RunFolder(Path path);
  RunFolder(const RunFolder&) = delete;
  ~RunFolder();

  // A checkpoint has its name only once it is whole, so the newest can always be trusted.
  std::optional<Path> newest_checkpoint() const;

  // Throws if the folder holds a run whose definition differs in any of these fields.
  void require_same(const Json& definition) const;

  // Makes this the folder of the run so defined, as it stood after `step`. `facts` are stored beside the
  // definition. Nothing is written or removed before this call.
  void begin(const Json& definition, const Json& facts, int64_t step);

  void append_metrics(const Json& line);

  // Has `write` fill a new checkpoint and makes that the latest. Only then are all but the newest `keep`
  // removed.
  void save(int64_t step, int64_t keep, const std::function<void(const Path&)>& write);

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
  void link_latest(const Path& checkpoint) const;
  void open_metrics(int64_t steps);

  Path path_;
  bool is_new_;
  Lock lock_;
  std::ofstream metrics_;
};

// Reads a file of a run, and refuses one of another version.
Json read_versioned(const Path& file);

}  // namespace tonic
