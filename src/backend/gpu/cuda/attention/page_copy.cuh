#pragma once

// Brings blocks of the KV cache into shared memory: through the tensor copy engine, or from FP8 by hand.

#include "backend/gpu/cuda/attention/online_softmax.cuh"
#include "backend/gpu/cuda/ptx/mma.cuh"
#include "backend/gpu/cuda/ptx/wgmma.cuh"
#include "backend/gpu/cuda/ptx/widen.cuh"

namespace tonic::gpu {

// The cache as one row for each head of each slot, in boxes of a page.
inline BoxesOf page_boxes(const Tensor& cache, int dim) {
  const int width = cache.dtype == DType::fp8 ? kBoxBytes : dim;  // Then the map is not used.
  return {cache.view(0, cache.count() / width, width), kPageTokens};
}

constexpr int kPagesInBlock = kKeyBlock / kPageTokens;

// Of consecutive producer warps, the even ones bring keys and the odd ones values. One warp cannot widen FP8
// as fast as the consumers use it, so there each has a partner.
constexpr int kWideningWarps = 4;

__device__ __forceinline__ bool brings_values() { return wave_index() % 2 != 0; }

// copy_pages() for an FP8 cache, by two warps that take every other page. Each run of sixteen codes lands
// where its first eight values belong, and the lane that asked for it widens it there.
template <int kDim, class Slot>
__device__ void widen_pages(Slot slot, const AttentionOperands<Bf16>& op, const int32_t* pages, int keys,
                            int head) {
  constexpr int kRuns = kPageTokens * kDim / sizeof(uint4) / kWave;  // Of a page, for each lane.
  const auto row = [](int run) { return run % 2 * 8 + lane_index() / 4; };
  const auto column = [](int run) { return run / 2 * 64 + lane_index() % 4 * 16; };
  const int first_page = wave_index() % kWideningWarps / 2;

  const bool has_page = lane_index() * kPageTokens < min(keys, 2 * kKeyBlock);
  const int my_page = has_page ? pages[lane_index()] : 0;
#pragma unroll 1
  for (int page = first_page; page < kPagesInBlock; page += 2) {
    const Fp8* codes = cached_head(op.fp8_cache, kDim, shuffle(my_page, page), head, 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = page * kPageTokens + row(run);
      start_small_copy(&slot.item.chunk(key, column(run)), codes + row(run) * kDim + column(run), key < keys);
    }
  }
  commit_small_copies();
  if (has_page && lane_index() >= kPagesInBlock && lane_index() % 2 == first_page)
    prefetch(cached_head(op.fp8_cache, kDim, my_page, head, 0), kPageTokens * kDim);
  await_small_copies<0>();

#pragma unroll 1
  for (int page = first_page; page < kPagesInBlock; page += 2) {
    uint4 codes[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      codes[run] = slot.item.chunk(page * kPageTokens + row(run), column(run));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = page * kPageTokens + row(run);
      slot.item.chunk(key, column(run)) = widen_eight_fp8(codes[run].x, codes[run].y);
      slot.item.chunk(key, column(run) + 8) = widen_eight_fp8(codes[run].z, codes[run].w);
    }
  }
  publish_shared_writes();
  constexpr int kFirstBarrier = 3;  // Those before are the block's and the consumers'.
  synchronize_warps<2 * kWave>(kFirstBarrier + brings_values());
  if (first_page == 0 && lane_index() == 0) slot.filled.arrive();
}

// By a whole warp, a page for each lane: fills a channel's slot with one key block of one head, where `head`
// counts through the keys and then the values. Pages past the tile's last position become zeros.
//
// A last page of values that is not full is copied by hand. Its other slots may hold NaN, which masking
// removes from a score but a weight of zero does not remove from a sum.
template <int kDim, class Slot>
__device__ void copy_pages(Slot slot, const AttentionOperands<Bf16>& op, const TensorMap& cache,
                           const Tile& tile, int block, int head) {
  const int32_t* pages = op.page_table + tile.first_page + block * kPagesInBlock;
  const int keys_left = tile.first_position + tile.rows - block * kKeyBlock;
  if (op.fp8_cache) return widen_pages<kDim>(slot, op, pages, keys_left, head);
  const int keys = min(keys_left, kKeyBlock);
  const int by_hand = head >= op.heads.kv && keys % kPageTokens != 0 ? keys / kPageTokens : -1;

  const int page = lane_index() % kPagesInBlock;
  const int box = lane_index() / kPagesInBlock;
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
  if (lane_index() == 0)
    slot.filled.arrive_expecting(sizeof slot.item / kPagesInBlock * (kPagesInBlock - (by_hand >= 0)));
}

}  // namespace tonic::gpu
