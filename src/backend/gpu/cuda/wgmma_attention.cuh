#pragma once

// The frame of the wgmma attention kernels. One block stays on each multiprocessor and works through (tile,
// head) pairs. Its producers run ahead, across pairs too, and its two consumer warpgroups take 64 of a
// tile's rows each. While one of them is in its softmax, the other has the tensor cores.

#include "backend/gpu/cuda/online_softmax.cuh"
#include "backend/gpu/cuda/wgmma.cuh"

namespace tonic::gpu {

constexpr int kConsumerGroups = Tile::kRows / kGroupRows;
constexpr int kConsumerWarps = kConsumerGroups * kWarpgroup / kWave;
constexpr int kBlockThreads = (kConsumerGroups + 1) * kWarpgroup;

using Staging = SharedRow<64>[kConsumerWarps][16];

template <class Layout>
Grid persistent_grid(const Device& device) {
  return {blocks(device.multiprocessors), kBlockThreads, sizeof(Layout) + kBoxAlignment};
}

// Initialises the channels and splits the block into its roles. The producer hands its spare registers over.
template <int kProducerRegisters, int kProducerWarps = 1, class Produce, class Consume, class... Channels>
__device__ __forceinline__ void specialise(Produce produce, Consume consume, Channels&... channels) {
  constexpr int kConsumerRegisters = (504 - kProducerRegisters) / kConsumerGroups / 8 * 8;
  if (threadIdx.x == 0) (channels.init(kConsumerWarps * kWave), ...);
  __syncthreads();
  begin_kernel();
  if (const int group = warpgroup_index(); group == kConsumerGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (wave_index() < kConsumerWarps + kProducerWarps) produce();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    consume(group);
  }
}

// Calls visit(tile, head) for this block's pairs. Their cost falls or rises along the list, so the blocks
// take them in alternating order, which evens their loads out with no shared counter.
template <class Visit>
__device__ __forceinline__ void for_my_pairs(const TileList& tiles, unsigned heads, Visit visit) {
  const unsigned count = *tiles.count * heads;
  for (unsigned round = 0;; ++round) {
    const unsigned index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= count) return;
    visit(Tile(tiles.tiles[index / heads]), index % heads);
  }
}

// Makes the two consumer warpgroups start their products in turn, so that they stay out of step.
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }

  __device__ void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(kConsumerGroups * kWarpgroup) : "memory");
  }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(kConsumerGroups * kWarpgroup) : "memory");
  }

  // Takes up the last pass, so that no barrier is left half arrived.
  __device__ ~Turns() {
    if (group_ == 0) take();
  }

 private:
  int group_;
};

}  // namespace tonic::gpu
