#pragma once

// cp.async, with which each thread copies 16 bytes into shared memory, and the tiles that it fills.

#include <algorithm>
#include <utility>

#include "backend/gpu/platform.cuh"

namespace tonic::gpu {

// Starts copying 16 bytes. If they do not exist, nothing is read and the target becomes zero.
__device__ __forceinline__ void start_small_copy(uint32_t target, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(target),
      "l"(source), "r"(int{exists}));
}

__device__ __forceinline__ void start_small_copy(void* target, const void* source, bool exists) {
  start_small_copy(shared_address(target), source, exists);
}

// The same where only the first `count` bytes exist.
__device__ __forceinline__ void start_partial_copy(void* target, const void* source, int count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(count));
}

__device__ __forceinline__ void commit_small_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kPending commits.
template <int kPending>
__device__ __forceinline__ void await_small_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

struct Place {
  unsigned row;
  unsigned column;
};

// Rows in shared memory. The swizzle puts the same columns of eight consecutive rows in different banks.
template <class T, int kRows, int kCols>
struct alignas(128) SharedTile {
  static constexpr int kInChunk = sizeof(uint4) / sizeof(T);
  static constexpr int kChunks = kCols / kInChunk;

  uint4 chunks[kRows][kChunks];

  __device__ uint4& at(unsigned row, unsigned column) { return chunks[row][chunk_of({row, column})]; }

  // A part of the tile, in which a warp goes from place to place.
  struct Part {
    uint32_t first;  // A multiple of 128.
    uint32_t rest;   // Of the first column's offset.

    // Of the sum of a lane's own place and a constant step, which have no bit in common. The swizzle is an
    // exclusive or, so a few registers and each instruction's own offset then serve all the steps.
    __device__ uint32_t address(Place mine, Place step) const {
      return (first + offset_of(mine) ^ rest ^ offset_of(step) % 128) + offset_of(step) / 128 * 128;
    }
  };

  // From a multiple of eight rows, and a column that is a multiple of the part's width or of 128 bytes.
  __device__ Part from(int row = 0, int column = 0) {
    const uint32_t bytes = column * sizeof(T);
    return {static_cast<uint32_t>(opaque(shared_address(this))) + row * uint32_t{sizeof chunks[0]} +
                bytes / 128 * 128,
            bytes % 128};
  }

  // By each of kWarps warps, for its share of the rows, which start at my_first_row(). next(row) gives each
  // of a lane's rows in turn, counting from there. Rows from `count` on and columns from `width` on become
  // zero.
  template <int kWarps, class Next>
  __device__ __forceinline__ void start_copy(int count, int width, Next next) {
    // A share of fewer than eight rows may start part of the way through the swizzle's period.
    const unsigned lead = kRows / kWarps % 8 == 0 ? 0 : my_first_row<kWarps>() % 8;
    const Part part = from(my_first_row<kWarps>() - lead);
    const Place mine = my_place();
#pragma unroll
    for (unsigned done = 0; done < kRows / kWarps; done += kRowsAtOnce) {
      const T* source = next(mine.row + done) + mine.column;
#pragma unroll
      for (unsigned column = 0; column < kCols; column += kLanesInRow * kInChunk) {
        const int left = mine.column + column < width ? count - mine.row : 0;
        start_small_copy(part.address({lead + mine.row, mine.column}, {done, column}), source + column,
                         static_cast<int>(done) < left);
      }
    }
  }

  // The same from rows that are evenly spaced.
  template <int kWarps>
  __device__ __forceinline__ void start_copy(int count, int width, const T* first, int64_t stride) {
    const T* source = first + my_place().row * stride;
    start_copy<kWarps>(count, width,
                       [&](int) { return std::exchange(source, source + kRowsAtOnce * stride); });
  }

  template <int kWarps>
  __device__ static int my_first_row() {
    static_assert(kRows / kWarps % kRowsAtOnce == 0);
    return wave_index() * (kRows / kWarps);
  }

 private:
  static constexpr int kLanesInRow = std::min(kChunks, kWave);
  static constexpr int kRowsAtOnce = kWave / kLanesInRow;

  __device__ static Place my_place() {
    const unsigned thread = opaque(threadIdx.x);
    return {thread % kWave / kLanesInRow, thread % kLanesInRow * kInChunk};
  }

  __device__ static unsigned chunk_of(Place place) {
    return place.column / kInChunk ^ (kChunks < 8 ? place.row / 2 % kChunks : place.row % 8);
  }

  __device__ static unsigned offset_of(Place place) {
    return (place.row * kChunks + chunk_of(place)) * sizeof(uint4);
  }
};

// Runs consume(step, stage) for each step from `first` up to `end`, after a barrier, while load(step, stage)
// fetches the following ones. Copies that were started before the call land with the first step, and
// meanwhile() runs while the first are on their way.
template <int kStages, class Load, class Consume, class Meanwhile>
__device__ __forceinline__ void pipeline(int first, int end, Load load, Consume consume,
                                         Meanwhile meanwhile) {
  const auto start = [&](int step, int stage) {
    if (step < end) load(step, stage);
    commit_small_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) start(first + stage, stage);
  meanwhile();
#pragma unroll 1
  for (int step = first, stage = 0, free = kStages - 1; step < end; ++step) {
    await_small_copies<kStages - 2>();
    __syncthreads();
    start(step + kStages - 1, free);
    consume(step, stage);
    free = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
}

template <int kStages, class Load, class Consume>
__device__ __forceinline__ void pipeline(int first, int end, Load load, Consume consume) {
  pipeline<kStages>(first, end, load, consume, [] {});
}

}  // namespace tonic::gpu
