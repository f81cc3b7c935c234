#pragma once

// Brings blocks of the KV cache into shared memory through the tensor copy engine.

#include "backend/gpu/cuda/online_softmax.cuh"
#include "backend/gpu/cuda/wgmma.cuh"

namespace tonic::gpu {

// The cache as one row for each head of each slot, in boxes of a page.
inline BoxesOf page_boxes(const Tensor& cache, int dim) {
  return {cache.view(0, cache.count() / dim, dim), kPageTokens};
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
  const int keys = min(tile.first_position + tile.rows - block * kKeyBlock, kKeyBlock);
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
