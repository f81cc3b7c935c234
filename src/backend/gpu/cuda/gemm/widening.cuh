#pragma once

// What the GEMMs that widen their weights share: above all their order, which makes their bits the same.
//
// The weights are operand A, which the tensor cores take from registers, so a loader can widen them there.
// The four lanes that share a row each take one chunk of it, 16 bytes of codes, and together those make a
// round. That permutes K within a round: its step s has values 4s to 4s + 3 of each chunk.
//
// Two rounds are a box, and a row's boxes are dealt in turn to a few parts, which are summed apart and then
// added in order. This is split-K, and it lets a few tokens give every SM enough work.

#include "backend/gpu/cuda/gemm/loaders.cuh"
#include "backend/gpu/kernels/gemm.cuh"

namespace tonic::gpu::widening {

constexpr int kRoundChunks = 4;
constexpr int kBoxRounds = 2;
constexpr int kBoxChunks = kBoxRounds * kRoundChunks;

// A chunk is widened eight values at a time, which are two steps, and meet 16 bytes of activations.
template <class Loader>
constexpr int kOctets = Loader::kChunkValues / 8;

// In shared memory, activations lie in units of 16 bytes. Those that meet the same octet of a round's chunks
// are neighbours.
template <class Loader>
__device__ __forceinline__ int place_of(unsigned unit) {
  const unsigned chunk = unit / kOctets<Loader>;
  return (chunk / kRoundChunks * kOctets<Loader> + unit % kOctets<Loader>)*kRoundChunks +
         chunk % kRoundChunks;
}

// Which of eight rows of a swizzled box this lane takes. Neighbouring quads then read different banks.
__device__ __forceinline__ unsigned my_row_of_eight() {
  const unsigned quad = threadIdx.x / kRoundChunks % 8;
  return quad ^ quad % 2 * 6;
}

template <class Loader, class Sums>
__device__ __forceinline__ void add_part(Sums& total, const Sums& part) {
  total.for_each([&](float& sum, int i, int j) { sum = fmaf(part.values[i][j], Loader::kSumFactor, sum); });
}

// A scale as a register holds it.
template <class Loader>
using HeldScale = std::conditional_t<sizeof(typename Loader::Scale) < 4, uint32_t, typename Loader::Scale>;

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

  // A chunk's scale, among those of its row in global memory. Chunks past the last repeat it.
  __device__ const typename Loader::Scale* place_of_scale(const typename Loader::Scale* row,
                                                          unsigned chunk) const {
    chunk = min(chunk, chunks() - 1U);
    return row + (Loader::kScalesEachChunk ? chunk : chunk * Loader::kChunkValues >> this->group_shift);
  }

  __device__ HeldScale<Loader> scale_of(const typename Loader::Scale* row, unsigned chunk) const {
    if constexpr (Loader::kHasRowScales) return {};
    __builtin_assume(__isGlobal(row));
    return *place_of_scale(row, chunk);
  }
};

// A GEMM's tokens in this order, each padded with zeros to whole rounds.
struct PermutedInputs {
  Tensor out;
  int chunk_values;
  Tensor cleared;  // Optional words that are set to zero on the way.
};

// It includes the GEMM's norm. Only for a Hopper.
Kernel prepare_permuted_inputs(const Device& device, const FusedLinear& fused, const PermutedInputs& op);

}  // namespace tonic::gpu::widening
