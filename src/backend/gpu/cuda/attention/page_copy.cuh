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

template <int kDim>
constexpr int kPagesInBlock = kWgmmaKeyBlock<kDim> / kPageTokens;

// Of consecutive producer warps, the even ones bring keys and the odd ones values. One warp cannot widen FP8
// as fast as the consumers use it, so there each has a partner.
constexpr int kWideningWarps = 4;

__device__ __forceinline__ bool brings_values() { return wave_index() % 2 != 0; }

// copy_pages() for an FP8 cache, by two warps that take every other page. Each run of sixteen codes lands
// where its first eight values belong, and the lane that asked for it widens it there.
template <int kDim, class Slot>
__device__ void widen_pages(Slot slot, const AttentionOperands<Bf16>& op, const int32_t* pages, int keys,
                            int head) {
  constexpr int kPages = kPagesInBlock<kDim>;
  constexpr int kStrip = kDim == 64 ? 64 : 128;                        // Columns that a warp takes at a time.
  constexpr int kRuns = kPageTokens * kStrip / sizeof(uint4) / kWave;  // Of a page's strip, for each lane.
  const int dim = op.heads.dim;
  const unsigned lane = opaque(lane_index());
  const auto row = [&](int run) -> int { return run % 2 * 8 + lane / 4; };
  const auto column = [&](int strip, int run) -> int { return strip + run / 2 * 64 + lane % 4 * 16; };
  const int first_page = wave_index() % kWideningWarps / 2;
  const auto for_my_strips = [&](auto visit) {
#pragma unroll 1
    for (int page = first_page; page < kPages; page += 2) {
#pragma unroll 1
      for (int strip = 0; strip < kDim; strip += kStrip) visit(page, strip);
    }
  };

  const bool has_page = lane_index() < 2 * kPages && lane_index() * kPageTokens < keys;
  const int my_page = has_page ? pages[lane_index()] : 0;
  for_my_strips([&](int page, int strip) {
    const Fp8* codes = cached_head(op.fp8_cache, dim, shuffle(my_page, page), head, 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = page * kPageTokens + row(run);
      start_small_copy(&slot.item.chunk(key, column(strip, run)), codes + row(run) * dim + column(strip, run),
                       key < keys && column(strip, run) < dim);
    }
  });
  commit_small_copies();
  if (has_page && lane_index() >= kPages && lane_index() % 2 == first_page)
    prefetch(cached_head(op.fp8_cache, dim, my_page, head, 0), kPageTokens * dim);
  await_small_copies<0>();

  for_my_strips([&](int page, int strip) {
    uint4 codes[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      codes[run] = slot.item.chunk(page * kPageTokens + row(run), column(strip, run));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int key = page * kPageTokens + row(run);
      slot.item.chunk(key, column(strip, run)) = widen_eight_fp8(codes[run].x, codes[run].y);
      slot.item.chunk(key, column(strip, run) + 8) = widen_eight_fp8(codes[run].z, codes[run].w);
    }
  });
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
  constexpr int kPages = kPagesInBlock<kDim>;
  constexpr int kKeys = kWgmmaKeyBlock<kDim>;
  const int32_t* pages = op.page_table + tile.first_page + block * kPages;
  const int keys_left = tile.first_position + tile.rows - block * kKeys;
  if (op.fp8_cache) return widen_pages<kDim>(slot, op, pages, keys_left, head);
  const int keys = min(keys_left, kKeys);
  const int by_hand = head >= op.heads.kv && keys % kPageTokens != 0 ? keys / kPageTokens : -1;

  const int page = lane_index() % kPages;
  const int box = lane_index() / kPages;
  if (box < slot.item.kBoxes && page != by_hand) {
    const int row =
        page * kPageTokens < keys ? (pages[page] * 2 * op.heads.kv + head) * kPageTokens : -kPageTokens;
    copy_boxes(slot.item.boxes[box][page * kPageTokens], cache, row, box, slot.filled);
  }
  if (by_hand >= 0) {
    const int dim = op.heads.dim;
    const Bf16* rows = cached_head(op.cache, dim, pages[by_hand], head, 0);
#pragma unroll 4
    for (unsigned i = opaque(lane_index()); i < kPageTokens * kDim / 8; i += kWave) {
      const int row = i / (kDim / 8);
      const int column = i % (kDim / 8) * 8;
      slot.item.chunk(by_hand * kPageTokens + row, column) =
          row < keys % kPageTokens && column < dim
              ? *reinterpret_cast<const uint4*>(rows + row * dim + column)
              : uint4{};
    }
    publish_shared_writes();
  }
  __syncwarp();
  if (lane_index() == 0) slot.filled.arrive_expecting(sizeof slot.item / kPages * (kPages - (by_hand >= 0)));
}

}  // namespace tonic::gpu
