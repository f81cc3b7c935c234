#pragma once

// The delta rule on tensor cores, a chunk of 16 tokens at a time.
//
// Let S be the state at a chunk's start, and d(t, j) the product of the decays after token j up to token t,
// with d(t) from the chunk's start. Unrolling the recurrence gives
//
//   update[t] = strength[t] * (v[t] - d(t) S^T k[t] - the sum over j < t of d(t, j) (k[t] . k[j]) update[j])
//   mixed[t]  = d(t) S^T q[t] + the sum over j <= t of d(t, j) (q[t] . k[j]) update[j]
//   next S    = d(15) S + the sum over j of d(15, j) k[j] update[j]^T
//
// The first line is a triangular system whose matrix does not depend on S. So every chunk's is inverted at
// once, and what is left to do in order is five small products a chunk.
//
// Row t of each of these matrices depends on no later token, and an mma gives a row the same bits whatever
// the others hold. So a chunk that is cut short gives its tokens the bits that the whole chunk would.

#include "backend/gpu/cuda/ptx/mma.cuh"
#include "backend/gpu/delta_net/operands.cuh"

namespace tonic::gpu {

constexpr int kAnchor = 4 * kChunk;

using ChunkOperands = DeltaOperands<Bf16>;

// One token's rows of the two triangles, for one head. Like a SharedRow, it is an odd number of 16 bytes.
struct alignas(16) TokenTerms {
  Bf16 inverse[kChunk];  // update[t] = the sum over j of inverse[j] * (v[j] - d(j) S^T k[j])
  Bf16 scores[kChunk];   // d(t, j) (q[t] . k[j])
  float from_start;      // d(t)
  float to_end;          // d(15, t)
};

// Rows in shared memory, for the products of mma.cuh.
struct PaddedRows {
  uint32_t first;
  uint32_t stride;

  // The rows of an array, from an element of one of them on.
  template <class Row>
  __device__ PaddedRows(const Row* /*rows*/, const Bf16* corner)
      : first(shared_address(corner)), stride(sizeof(Row)) {}

  template <int kCols>
  __device__ explicit PaddedRows(const SharedRow<kCols>* rows, int column = 0)
      : PaddedRows(rows, rows->values + column) {}

  __device__ uint32_t address(Place mine, Place step) const {
    return first + (mine.row + step.row) * stride + (mine.column + step.column) * sizeof(Bf16);
  }
};

// By kThreads threads, of which this is `thread`. Starts copying kBytes into each of kRows rows, from rows
// that lie `stride` elements apart. What is past `count` rows or `bytes` bytes becomes zero.
template <int kRows, int kBytes, int kThreads, class Row, class T>
__device__ __forceinline__ void start_rows_copy(Row* target, const T* source, int64_t stride, int count,
                                                int bytes, unsigned thread) {
  constexpr int kInRow = kBytes / sizeof(uint4);
#pragma unroll
  for (int done = 0; done < kRows * kInRow; done += kThreads) {
    const int row = (done + thread) / kInRow;
    const int piece = (done + thread) % kInRow;
    if (done + kThreads <= kRows * kInRow || row < kRows) {
      start_small_copy(reinterpret_cast<uint4*>(target + row) + piece,
                       reinterpret_cast<const uint4*>(source + row * stride) + piece,
                       row < count && piece * static_cast<int>(sizeof(uint4)) < bytes);
    }
  }
}

// S or D at every kAnchor-th position, by the batch row of that position over kAnchor. Each has a row of
// kMaxKeyDim for each column of values.
struct Anchors {
  Bf16* states;
  Bf16* gradients;

  explicit Anchors(const std::array<Tensor, 2>& tensors)
      : states(tensors[0].data<Bf16>()), gradients(tensors[1].data<Bf16>()) {}

  __device__ static int64_t offset(const DeltaHeads& heads, int row, int value_column) {
    return (int64_t{row / kAnchor} * heads.value_width() + value_column) * kMaxKeyDim;
  }
};

Kernel prepare_chunk_keys_grad(const Device& device, const DeltaProblem& problem,
                               const std::array<Tensor, 2>& anchors);

}  // namespace tonic::gpu
