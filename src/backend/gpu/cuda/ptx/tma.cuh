#pragma once

// TMA, Hopper's engine for copying tiles into shared memory, and the mbarriers that tell when they are there.

#include "backend/gpu/cuda/ptx/tensor_map.h"
#include "backend/gpu/platform.cuh"

namespace tonic::gpu {

// Orders this thread's ordinary writes to shared memory before later reads by wgmma or the copy engine.
__device__ __forceinline__ void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier for some of a block's warps. Number zero is the whole block's.
template <int kThreads>
__device__ __forceinline__ void synchronize_warps(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// A cluster of two blocks.
constexpr int kPair = 2;

__device__ __forceinline__ int rank_in_pair() { return blockIdx.x % kPair; }

// A barrier for all the threads of both blocks.
__device__ __forceinline__ void synchronize_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A phase completes when the expected arrivals, and any bytes that they announced, are in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    publish_shared_writes();
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // At this barrier's counterpart in a block of the cluster.
  __device__ void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Holds the current phase open until this thread's cp.async copies have landed.
  __device__ void hold_for_small_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Phases count from zero, and -1 is complete from the start. Wait only for the current or previous one.
  __device__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A box in shared memory starts on a multiple of this, the period of its swizzle.
constexpr int kBoxAlignment = 8 * kBoxBytes;

// The block's shared memory, from the first such multiple on. Ask for kBoxAlignment more than the layout.
template <class Layout>
__device__ __forceinline__ Layout& aligned_shared_memory() {
  std::byte* start = &shared_memory<std::byte>();
  return *reinterpret_cast<Layout*>(start + -shared_address(start) % kBoxAlignment);
}

// The same address, in a form that the compiler keeps in a register instead of working it out in every loop.
template <class T>
__device__ __forceinline__ T* kept(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(shuffle(shared_address(shared), 0)));
}

enum class Reuse : uint64_t {  // L2 eviction policies.
  never = 0x12f0000000000000,
  normal = 0x1000000000000000,
};

// Who receives a copy. In a pair, each block gets it at the same place and on its own barrier.
enum class Reach { block, pair };

// Starts copying a map's boxes abreast, from a row and a box in it on, to consecutive boxes in shared memory.
// Their bytes count towards `landed`.
template <Reach kReach = Reach::block>
__device__ __forceinline__ void copy_boxes(void* target, const TensorMap& source, int row, int first_box,
                                           Barrier& landed, Reuse reuse = Reuse::normal) {
  const auto copy = [&](int offset, int x, int z) {
#define TONIC_COPY(multicast, blocks)                                                                  \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " blocks                               \
               "%6;" ::"r"(shared_address(target) + offset),                                           \
               "l"(&source.map), "r"(x), "r"(row), "r"(z), "r"(shared_address(&landed)),               \
               "l"(static_cast<uint64_t>(reuse))                                                       \
               : "memory")
    if constexpr (kReach == Reach::pair) TONIC_COPY(".multicast::cluster", "3, ");
    if constexpr (kReach == Reach::block) TONIC_COPY("", "");
#undef TONIC_COPY
  };
  if (source.boxes_divide_rows) return copy(0, 0, first_box);
#pragma unroll 1
  for (int box = 0; box < source.abreast; ++box)
    copy(box * source.box_bytes, (first_box + box) * kBoxBytes, 0);
}

// Starts the map itself on its way to a cache.
__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace tonic::gpu
