#pragma once

#include "ops/backend.h"

namespace tonic {

// Joins the devices of a job's ranks. A rank on its own has none, and emits no collectives.
class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Launches follow the back end's queue. A start and its finish are known by the address of their `whole`.
  virtual Kernel prepare(const Collective& op) = 0;

  // Whether its launches only enqueue work, so that a graph can hold them.
  virtual bool can_be_captured() const { return false; }

  // Graphs that hold collectives must be captured by all ranks together. So each asks this with its own wish
  // to capture them anew, and all get one answer. Ranks whose launches cannot be captured need not agree.
  virtual bool agree_to_recapture(bool wishes_to) { return wishes_to; }

 private:
  int rank_;
  int size_;
};

}  // namespace tonic
