#pragma once

#include "backend/gpu/kernels/attention.cuh"

namespace tonic::gpu {

// A tile's queries for one KV head, as (token, query head) pairs, so that a group's heads share each key that
// is loaded. Rows count from `first`, and those past the end repeat the last token.
template <class T = Bf16>
struct PackedQueries {
  const AttentionOperands<T>& op;
  const Tile& tile;
  int kv_head;
  int first = 0;

  // This block's first run of kRows, in a grid from packed_blocks().
  template <int kRows>
  __device__ static PackedQueries of_block(const AttentionOperands<T>& op, const Tile& tile) {
    return {op, tile, static_cast<int>(blockIdx.x % op.heads.kv),
            static_cast<int>(blockIdx.x / op.heads.kv * kRows)};
  }

  __device__ PackedQueries from(int row) const { return {op, tile, kv_head, first + row}; }
  __device__ int count() const { return tile.rows * op.group - first; }

  __device__ int head(int row) const {
    return kv_head * op.group + first + row - tokens_before(row) * op.group;
  }
  __device__ int place(int row) const { return min(tokens_before(row), tile.rows - 1); }
  __device__ int token(int row) const { return tile.first_row + place(row); }
  __device__ const T* query(int row) const { return op.q.from(tile.first_row, head(row))[place(row)]; }
  __device__ T* output(int row) const { return op.out[token(row)] + head(row) * op.heads.dim; }

  // What the first `rows` see between them.
  __device__ Span keys_seen(int rows) const {
    return op.keys_seen(tile, place(0), place(rows - 1) - place(0) + 1);
  }

  __device__ void report(int row, float log_sum) const {
    if (op.log_sums && row < count()) op.log_sums[token(row)][head(row)] = log_sum;
  }

  __device__ int tokens_before(int row) const { return op.per_group(first + row); }
};

// Calls visit(queries) for each run of kRows that falls to this block, in a grid from packed_blocks().
template <int kRows, class T, class Visit>
__device__ __forceinline__ void for_my_queries(const AttentionOperands<T>& op, Visit visit) {
  op.tiles.for_mine([&](const Tile& tile) {
    auto queries = PackedQueries<T>::template of_block<kRows>(op, tile);
    for (; queries.count() > 0; queries.first += gridDim.x / op.heads.kv * kRows) visit(queries);
  });
}

// A block for each run of `rows` in a tile of `tokens`.
inline dim3 packed_blocks(const AttentionProblem& problem, int tokens, int rows) {
  return blocks(ceil_div(tokens * problem.heads.group(), rows) * problem.heads.kv,
                tiles_in_grid(problem, problem.q));
}

}  // namespace tonic::gpu
