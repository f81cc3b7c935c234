#pragma once

#include "backend/gpu/attention.cuh"

namespace tonic::gpu {

// A tile's queries for one KV head, as (token, query head) pairs, so that a group's heads share each key that
// is loaded. Rows count from `first`, and those past the end repeat the last position.
struct PackedQueries {
  const AttentionOperands<Bf16>& op;
  const Tile& tile;
  int kv_head;
  int first = 0;

  __device__ PackedQueries from(int row) const { return {op, tile, kv_head, first + row}; }
  __device__ int count() const { return tile.rows * op.heads.group() - first; }

  __device__ int head(int row) const { return kv_head * op.heads.group() + (first + row) % op.heads.group(); }
  __device__ int token(int row) const { return tile.first_row + place(row); }
  __device__ int position(int row) const { return tile.first_position + place(row); }
  __device__ const Bf16* query(int row) const { return op.qkv[token(row)] + op.query_column(head(row)); }
  __device__ Bf16* output(int row) const { return op.out[token(row)] + op.query_column(head(row)); }

  __device__ void report(int row, float log_sum) const {
    if (op.log_sums && row < count()) op.log_sums[token(row)][head(row)] = log_sum;
  }

 private:
  __device__ int place(int row) const { return min((first + row) / op.heads.group(), tile.rows - 1); }
};

// Calls visit(queries) for each run of kRows that falls to this block, in a grid from packed_blocks().
template <int kRows, class Visit>
__device__ __forceinline__ void for_my_queries(const AttentionOperands<Bf16>& op, Visit visit) {
  op.tiles.for_mine([&](const Tile& tile) {
    PackedQueries queries{op, tile, static_cast<int>(blockIdx.x % op.heads.kv),
                          static_cast<int>(blockIdx.x / op.heads.kv * kRows)};
    for (; queries.count() > 0; queries.first += gridDim.x / op.heads.kv * kRows) visit(queries);
  });
}

// A block for each run of `rows` in a tile of `tokens`.
inline dim3 packed_blocks(const Attention& op, int tokens, int rows) {
  return blocks(ceil_div(tokens * op.heads.group(), rows) * op.heads.kv,
                tiles_in_grid(op.tiles, op.out.rows, static_cast<bool>(op.cache)));
}

}  // namespace tonic::gpu
