#pragma once

#include <functional>
#include <vector>

#include "ops/backend.h"
#include "program/program.h"

namespace tonic {

// Turning these off gives every temporary memory of its own, and every op a kernel of its own. Neither may
// change any result.
enum class BufferReuse : uint8_t { on, off };
enum class Fusion : uint8_t { on, off };

// A program bound to a back end's kernels, with its temporaries and workspaces planned into one arena.
// Constructing one allocates no device memory, and neither does running it.
class Executable {
 public:
  struct Step {
    Op op;
    Kernel kernel;
    std::shared_ptr<Storage> workspace;
  };

  Executable(Backend& backend, const Program& program, BufferReuse reuse = BufferReuse::on,
             Fusion fusion = Fusion::on);

  const std::vector<Step>& steps() const { return steps_; }
  int64_t arena_bytes() const { return arena_bytes_; }

  // Nothing in the arena outlasts a run, so executables may share one. Temporaries may also lie in
  // gradients that the program overwrites, which must have their address by now.
  void bind(std::byte* arena);

  // Makes later runs replay one graph, unless a collective waits on the host. No tensor may move after it.
  void capture();

  // Whether this rank, or any other that shares the program's collectives, wishes to drop its graphs. They
  // all ask at the same point.
  bool any_rank_recaptures(bool this_one_does) const;

  // Enqueues the program.
  void run() const;

  // Runs the program one op at a time and returns the seconds that each took, launch included.
  std::vector<double> time_steps() const;

 private:
  struct Placement {
    std::shared_ptr<Storage> storage;
    std::shared_ptr<Storage> lender;  // Null in the arena.
    int64_t offset = 0;
  };

  Backend* backend_;
  std::vector<Step> steps_;
  std::vector<Placement> placements_;
  int64_t arena_bytes_ = 0;
  std::function<void()> replay_;
};

}  // namespace tonic
