#pragma once

// The operands of attention and of its gradient, as every attention kernel receives them.

#include "backend/gpu/pages.cuh"

namespace tonic::gpu {

struct TileList {
  const Tile* tiles;
  const int32_t* count;

  // The grid's y axis strides through the list, whose length is known only on the device.
  template <class Visit>
  __device__ __forceinline__ void for_mine(Visit visit) const {
    for (int index = blockIdx.y, end = *count; index < end; index += gridDim.y) visit(Tile(tiles[index]));
  }
};

// The grid's height. Without a cache the list may be as long as the batch, but seldom is: allow for full
// tiles.
inline int64_t tiles_in_grid(const Tensor& tiles, int64_t rows, bool paged) {
  constexpr int64_t kTallestGrid = 65535;
  return std::min(paged ? tiles.rows : ceil_div(rows, Tile::kRows), kTallestGrid);
}

template <class T>
struct AttentionOperands {
  Matrix<T> qkv;
  Matrix<T> cache;
  const int32_t* page_table;
  Matrix<T> out;
  Matrix<float> log_sums;
  TileList tiles;
  Heads heads;
  float scale;
  int window;  // With no window, longer than any sequence.
  const T* sinks;

  explicit AttentionOperands(const Attention& op)
      : qkv(op.qkv),
        cache(op.cache),
        page_table(op.page_table.data<int32_t>()),
        out(op.out),
        log_sums(op.log_sums),
        tiles{op.tiles.data<Tile>(), op.tile_count.data<int32_t>()},
        heads(op.heads),
        scale(op.scale),
        window(op.window > 0 ? op.window : 1 << 30),
        sinks(op.sinks.data<T>()) {}

  __device__ int first_key(int position) const { return max(position - window + 1, 0); }
  __device__ float sink(int head) const {
    return sinks == nullptr ? -INFINITY : static_cast<float>(sinks[head]);
  }

  __device__ KeysAndValues<T> keys_and_values(const Tile& tile, int kv_head) const {
    return {qkv, cache, page_table, heads, tile, kv_head};
  }

  // Column offsets in a row of qkv.
  __device__ int query_column(int head) const { return head * heads.dim; }
  __device__ int key_column(int kv_head) const { return heads.q_width() + kv_head * heads.dim; }
  __device__ int value_column(int kv_head) const { return key_column(kv_head) + heads.kv_width(); }
};

// With weights P = exp(scale * Q K' - log_sums) and delta = rowsum(d_out * out):
//   dS = P * (d_out V' - delta)      dQ = scale * dS K      dK = scale * dS' Q      dV = P' d_out
//
// The gradient is two kernels, so that each output has one writer and no sum needs atomics. The first owns
// queries. The second owns keys, and has the scores transposed. Both find delta in the workspace, as [tokens,
// query heads].
template <class T>
struct AttentionGradOperands : AttentionOperands<T> {
  Matrix<T> d_out;
  Matrix<T> d_qkv;

  explicit AttentionGradOperands(const AttentionGrad& op)
      : AttentionOperands<T>(Attention{.qkv = op.qkv,
                                       .tiles = op.tiles,
                                       .tile_count = op.tile_count,
                                       .out = op.out,
                                       .log_sums = op.log_sums,
                                       .heads = op.heads,
                                       .scale = op.scale,
                                       .window = op.window}),
        d_out(op.d_out),
        d_qkv(op.d_qkv) {}

  // How many queries, from a tile's first row on, see any of its keys.
  __device__ int queries_seeing(const Tile& tile) const {
    return min(tile.end_position - tile.first_position, tile.rows - 1 + this->window);
  }
};

// Computes delta, then runs those two kernels.
Kernel attention_gradient(const Device& device, const AttentionGrad& op, Kernel queries, Kernel keys);

}  // namespace tonic::gpu
