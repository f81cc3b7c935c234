#pragma once

// How operands reach the matrix cores through LDS. gfx942 can neither copy whole chunks into LDS nor
// transpose what it reads there, so a block fetches into registers a step ahead and transposes on the way in.

#include "backend/gpu/hip/mfma.cuh"

namespace tonic::gpu {

// A step along the depth is one cache line of each operand's lines, and two multiply_add()s.
constexpr int kStepBytes = 128;
constexpr int kStepChunks = kStepBytes / kChunkBytes;
constexpr int kStepHalves = kStepChunks / kQuarters;

// One step of kLines lines. A line spans the 32 banks, and its chunks are permuted so that the lanes which
// share a cycle meet in none, whether they read fragments or write a Patch either way.
template <int kLines>
class Panel {
 public:
  __device__ Chunk& at(unsigned line, unsigned chunk) {
    return chunks_[line * kStepChunks + (chunk ^ line % 8 ^ line / 8 % 4 * 2)];
  }

  // This lane's operand in the tile-th 16 lines from `first`, a multiple of 32. The permutation repeats every
  // 32 lines, and saying so leaves the compiler with four addresses and constant offsets.
  __device__ Chunk fragment(int first, int tile, int half) {
    const Chunk& in_first_lines = at(tile % 2 * kMfmaLines + my_line(), half * kQuarters + my_quarter());
    return (&in_first_lines)[(first + tile / 2 * 32) * kStepChunks];
  }

 private:
  Chunk chunks_[kLines * kStepChunks];
};

// A thread's share of a block of rows that are kChunks wide: one chunk of four consecutive rows.
template <int kChunks, class Held = Chunk>
struct Patch {
  static constexpr int kRows = 4;
  Held rows[kRows];

  // Sixteen neighbouring lanes take four chunks of sixteen rows.
  __device__ static int chunk() { return threadIdx.x / 16 % (kChunks / 4) * 4 + threadIdx.x % 4; }
  __device__ static int first_row() {
    return (threadIdx.x / (4 * kChunks) * 4 + threadIdx.x / 4 % 4) * kRows;
  }
};

// For 64 rows of 16-bit elements: each column becomes a line.
template <int kChunks>
__device__ __forceinline__ void put_columns(Panel<kChunks * 8>& panel, const Patch<kChunks>& patch) {
  using Words = uint32_t __attribute__((vector_size(8), may_alias));
  const auto& rows = patch.rows;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Chunk& target = panel.at(patch.chunk() * 8 + i, patch.first_row() / 8);
    reinterpret_cast<Words*>(&target)[patch.first_row() / 4 % 2] = Words{
        halves_of(rows[0][i / 2], rows[1][i / 2], i % 2), halves_of(rows[2][i / 2], rows[3][i / 2], i % 2)};
  }
}

// Takes a block through steps first to end. Each is fetch(step)ed into registers while the one before is in
// use, then put() into LDS, and then every wave may use(step) it.
template <class Fetch, class Put, class Use>
__device__ __forceinline__ void pipeline(int first, int end, Fetch fetch, Put put, Use use) {
  if (first < end) fetch(first);
  // Otherwise every step would wait for what was loaded before the loop, and so for its own fetch.
  finish_loads();
  for (int step = first; step < end; ++step) {
    put();
    __syncthreads();
    if (step + 1 < end) fetch(step + 1);
    use(step);
    __syncthreads();
  }
}

__device__ __forceinline__ Chunk load_chunk(const void* source) { return load_unaligned<Chunk>(source); }

// The same at an operand's edge, where only so many bytes exist and the rest read as zeros.
__device__ __forceinline__ Chunk load_chunk(const void* source, int bytes) {
  if (bytes >= kChunkBytes) return load_chunk(source);
  __uint128_t bits = 0;
#pragma unroll 1
  while (bytes > 0) bits = bits << 8 | static_cast<const uint8_t*>(source)[--bytes];
  return std::bit_cast<Chunk>(bits);
}

}  // namespace tonic::gpu
