#pragma once

// The pipeline through which a producer warp hands tiles in shared memory to consumer warps. It is a ring of
// stages, each with two barriers: the producer waits until a stage is empty and has TMA fill it, and the
// consumers wait until it is full, use it and release it.

#include "backend/gpu/cuda/ptx/tma.cuh"

namespace tonic::gpu {

// Where one thread is in the ring. Each time round is a new phase of the barriers.
struct PipelineState {
  int stage = 0;
  int phase = 0;

  __device__ static PipelineState after(unsigned items, int stages) {
    return {static_cast<int>(items % stages), static_cast<int>(items / stages)};
  }

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, ++phase;
  }
};

// The barriers alone, for a kernel that lays its stages out itself.
template <int kMostStages>
class Pipeline {
 public:
  // For each stage in use, before a barrier for the block.
  __device__ void init(int stage, int consumers) {
    full_[stage].init(1);
    empty_[stage].init(consumers);
  }

  // Waits for room. The producer then fills the stage, and arrives once at the barrier that this returns.
  __device__ Barrier& acquire(PipelineState at) {
    empty_[at.stage].wait(at.phase - 1);
    return full(at.stage);
  }

  // The same barrier without the wait, which the first time round needs none.
  __device__ Barrier& full(int stage) { return full_[stage]; }

  __device__ void wait(PipelineState at) { full_[at.stage].wait(at.phase); }

  // By a consumer that is one thread.
  __device__ void release(int stage) { empty_[stage].arrive(); }

  // By one that is a whole warp. Where both blocks of a pair fill each stage, it is a consumer of both.
  template <Reach kReach>
  __device__ void release_by_warp(int stage) {
    if (kReach == Reach::block && lane_index() == 0) release(stage);
    if (kReach == Reach::pair && lane_index() < kPair) empty_[stage].arrive_in(lane_index());
  }

 private:
  Barrier full_[kMostStages];
  Barrier empty_[kMostStages];
};

// Where a producer puts an item, and the barrier at which it then arrives.
template <class Item>
struct Slot {
  Item& item;
  Barrier& filled;
};

// A pipeline with an item for each stage. The producer and each consumer count passing items from zero.
template <class Item, int kStages>
class RingBuffer {
 public:
  __device__ void init(int consumers) {
    for (int stage = 0; stage < kStages; ++stage) pipeline_.init(stage, consumers);
  }

  __device__ Slot<Item> reserve(unsigned index) {
    return {items_[index % kStages], pipeline_.acquire(PipelineState::after(index, kStages))};
  }

  __device__ Item& receive(unsigned index) {
    pipeline_.wait(PipelineState::after(index, kStages));
    return items_[index % kStages];
  }

  __device__ void release(unsigned index) { pipeline_.release(index % kStages); }

  template <Reach kReach>
  __device__ void release_by_warp(unsigned index) {
    pipeline_.template release_by_warp<kReach>(index % kStages);
  }

  // The producer's last act in a pair: a block must outlive the other's signals to it.
  __device__ void drain(unsigned index) {
    for (int i = 0; i < kStages; ++i) reserve(index + i);
  }

 private:
  Item items_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace tonic::gpu
