#pragma once

// Brings blocks of the KV cache into shared memory: through the tensor copy engine, or from FP8 by hand.

#include "backend/gpu/cuda/online_softmax.cuh"
#include "backend/gpu/cuda/wgmma.cuh"
#include "backend/gpu/cuda/widen.cuh"

namespace tonic::gpu {

// The cache as one row for each head of each slot, in boxes of a page.
inline BoxesOf page_boxes(const Tensor& cache, int dim) {
  const int width = cache.dtype == DType::fp8 ? kBoxBytes : dim;  // Then the map is not used.
  return {cache.view(0, cache.count() / width, width), kPageTokens};
}

// copy_pages() for an FP8 cache. The loads are waited for a few at a time, so the pages go to the L2 cache
// first.
template <int kDim, class Slot>
__device__ void widen_pages(Slot slot, const AttentionOperands<Bf16>& op, const int32_t* pages, int keys,
                            int head) {
  constexpr int kLanesInRow = kDim / sizeof(uint4);
  constexpr int kRowsInLoad = kWave / kLanesInRow;
  constexpr int kLoads = 4;
  const int column = lane_index() % kLanesInRow * sizeof(uint4);
  const bool has_page = lane_index() * kPageTokens < min(keys, 2 * kKeyBlock);
  const int my_page = has_page ? pages[lane_index()] : 0;
  if (has_page) prefetch(cached_head(op.fp8_cache, kDim, my_page, head, 0), kPageTokens * kDim);

#pragma unroll 1
  for (int first = 0; first < kKeyBlock; first += kLoads * kRowsInLoad) {
    const auto key = [&](int i) { return first + i * kRowsInLoad + lane_index() / kLanesInRow; };
    uint4 codes[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Fp8* row =
          cached_head(op.fp8_cache, kDim, shuffle(my_page, key(i) / kPageTokens), head, key(i) % kPageTokens);
      if (key(i) < keys) codes[i] = __ldcg(reinterpret_cast<const uint4*>(row + column));
    }
    const auto widened = [](uint32_t low, uint32_t high) {
      return uint4{widen_fp8<0, 1>(low), widen_fp8<2, 3>(low), widen_fp8<0, 1>(high), widen_fp8<2, 3>(high)};
    };
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      slot.item.chunk(key(i), column) = widened(codes[i].x, codes[i].y);
      slot.item.chunk(key(i), column + 8) = widened(codes[i].z, codes[i].w);
    }
  }
  publish_shared_writes();
  __syncwarp();
  if (lane_index() == 0) slot.filled.arrive();
}

// By a whole warp, a page for each lane: fills a channel's slot with one key block of one head, where `head`
// counts through the keys and then the values. Pages past the tile's last position become zeros.
//
// A last page of values that is not full is copied by hand. Its other slots may hold NaN, which masking
// removes from a score but a weight of zero does not remove from a sum.
template <int kDim, class Slot>
__device__ void copy_pages(Slot slot, const AttentionOperands<Bf16>& op, const TensorMap& cache,
                           const Tile& tile, int block, int head) {
  constexpr int kPages = kKeyBlock / kPageTokens;
  const int32_t* pages = op.page_table + tile.first_page + block * kPages;
  const int keys_left = tile.first_position + tile.rows - block * kKeyBlock;
  if (op.fp8_cache) return widen_pages<kDim>(slot, op, pages, keys_left, head);
  const int keys = min(keys_left, kKeyBlock);
  const int by_hand = head >= op.heads.kv && keys % kPageTokens != 0 ? keys / kPageTokens : -1;

  const int page = lane_index() % kPages;
  const int box = lane_index() / kPages;
  if (box < slot.item.kBoxes && page != by_hand) {
    const int row =
        page * kPageTokens < keys ? (pages[page] * 2 * op.heads.kv + head) * kPageTokens : -kPageTokens;
    copy_boxes(slot.item.boxes[box][page * kPageTokens], cache, row, box, slot.filled);
  }
  if (by_hand >= 0) {
    const auto* source = reinterpret_cast<const uint4*>(cached_head(op.cache, kDim, pages[by_hand], head, 0));
#pragma unroll 4
    for (int i = lane_index(); i < kPageTokens * kDim / 8; i += kWave) {
      const int key = by_hand * kPageTokens + i / (kDim / 8);
      slot.item.chunk(key, i % (kDim / 8) * 8) = key < keys ? source[i] : uint4{};
    }
    publish_shared_writes();
  }
  __syncwarp();
  if (lane_index() == 0) slot.filled.arrive_expecting(sizeof slot.item / kPages * (kPages - (by_hand >= 0)));
}

}  // namespace tonic::gpu
