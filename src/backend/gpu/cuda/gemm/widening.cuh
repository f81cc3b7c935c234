#pragma once

// What the GEMMs that widen their weights share, streaming.cuh and widening_many.cu: above all their order,
// which makes their bits the same.
//
// The weights are operand A, which the tensor cores take from registers, so a loader can widen them there.
// The four lanes that share a row each take one chunk of it, 16 bytes of codes, and together those make a
// round. That permutes K within a round: its step s has values 4s to 4s + 3 of each chunk. The two halves of
// a row are summed apart and then added. This is split-K, at a place that only the width decides, and it lets
// a single token give every SM enough warps.

#include "backend/gpu/cuda/gemm/loaders.cuh"
#include "backend/gpu/kernels/gemm.cuh"

namespace tonic::gpu::widening {

constexpr int kRoundChunks = 4;
constexpr int kStageRounds = 2;
constexpr int kStageChunks = kStageRounds * kRoundChunks;

// A chunk is widened eight values at a time, which are two steps, and meet 16 bytes of activations.
template <class Loader>
constexpr int kOctets = Loader::kChunkValues / 8;

// The first half of a row is this many stages.
__host__ __device__ inline int stages_in_half(int chunks) { return ceil_div(chunks, 2 * kStageChunks); }

// Fills this lane's i-th row in the operands of two steps, from one octet of its chunk.
template <bool kIsUsual, class Loader>
__device__ __forceinline__ void widen_octet(uint32_t (*steps)[4], int i, const uint4& chunk, int octet,
                                            const Loader& loader) {
  const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int pair = 0; pair < 4; ++pair)
    steps[pair / 2][pair % 2 * 2 + i] = loader.template pair<kIsUsual>(words, 4 * octet + pair);
}

template <class Loader>
struct Weights : EncodedMatrix<uint4, typename Loader::Scale> {
  using Weights::EncodedMatrix::EncodedMatrix;

  __device__ int chunks() const { return this->codes.cols; }

  // A chunk's scale, from those of its row in global memory. Chunks past the last repeat it.
  __device__ auto scale_of(const typename Loader::Scale* row, unsigned chunk) const {
    chunk = min(chunk, chunks() - 1U);
    if constexpr (Loader::kHasRowScales) return typename Loader::Scale{};
    return __ldg(row +
                 (Loader::kScalesEachChunk ? chunk : chunk * Loader::kChunkValues >> this->group_shift));
  }
};

}  // namespace tonic::gpu::widening
