// The gradient of flash attention on wgmma, as the two kernels that AttentionGradOperands describes. Each
// keeps a tile of one head in shared memory and streams the other side past it.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/wgmma_attention.cuh"

namespace tonic::gpu {
namespace {

using Operands = AttentionGradOperands<Bf16>;

constexpr int kProducerRegisters = 24;

template <int kDim>
struct KeyBlock {
  BoxTile<kKeyBlock, kDim> keys;
  BoxTile<kKeyBlock, kDim> values;

  // By the producer warp.
  __device__ __forceinline__ void start_copy(Barrier& filled, const Operands& op, const TensorMap& qkv,
                                             int first_row, int kv_head) {
    if (lane_index() == 0) {
      filled.arrive_expecting(sizeof keys + sizeof values);
      keys.start_copy(qkv, first_row, op.key_column(kv_head), filled);
      values.start_copy(qkv, first_row, op.value_column(kv_head), filled);
    }
    __syncwarp();
  }
};

struct QuerySources {
  const TensorMap& qkv;
  const TensorMap& d_out;
  const float* deltas;
};

template <int kCount, int kDim>
struct QueryBlock {
  BoxTile<kCount, kDim> queries;
  BoxTile<kCount, kDim> d_out;
  QueryStatistics<kCount> statistics;

  // By the producer warp.
  __device__ __forceinline__ void start_copy(Barrier& filled, const Operands& op, const QuerySources& sources,
                                             int first_row, int count, int head) {
#pragma unroll 1
    for (int query = lane_index(); query < kCount; query += kWave)
      statistics.start_copy(query, op, sources.deltas, first_row, count, head);
    filled.hold_for_small_copies();
    __syncwarp();
    if (lane_index() == 0) {
      filled.arrive_expecting(sizeof queries + sizeof d_out);
      queries.start_copy(sources.qkv, first_row, head * kDim, filled);
      d_out.start_copy(sources.d_out, first_row, head * kDim, filled);
    }
    __syncwarp();
  }
};

template <int kDim>
struct QueryLayout {
  Channel<QueryBlock<Tile::kRows, kDim>, kDim == 64 ? 2 : 1> kept;
  Channel<KeyBlock<kDim>, kDim == 64 ? 4 : 2> streamed;
  Staging staging;
};

template <int kDim>
struct KeyLayout {
  static constexpr int kQueries = kDim == 64 ? 128 : 64;  // As many as the registers allow.

  Channel<KeyBlock<kDim>, kDim == 64 ? 2 : 1> kept;
  Channel<QueryBlock<kQueries, kDim>, 4> streamed;
  Staging staging;
};

// Starts scores = a b' and d_weights = c d' as two commits.
template <class Result, class Kept, class Streamed>
__device__ __forceinline__ void start_both(const Turns& turns, int group, Result& scores, const Kept& a,
                                           const Streamed& b, Result& d_weights, const Kept& c,
                                           const Streamed& d) {
  turns.take();
  begin_products(scores, d_weights);
  start_dot_rows(scores, a, group * kGroupRows, b);
  commit_products();
  start_dot_rows(d_weights, c, group * kGroupRows, d);
  commit_products();
  turns.pass();
}

template <int kDim>
__device__ __forceinline__ void store_gradient(WarpTile<16, kDim>& gradient, float factor, Staging& staging,
                                               const Operands& op, const Tile& tile, int column) {
  const int my_first = 16 * wave_index();
  gradient.for_each([&](float& value, int, int) { value *= factor; });
  store_rows(gradient, staging[wave_index()], tile.rows - my_first, kDim,
             [&](int row) { return op.d_qkv[tile.first_row + my_first + row] + column; });
}

template <int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    query_grad(const __grid_constant__ Operands op, const __grid_constant__ TensorMap qkv,
               const __grid_constant__ TensorMap d_out, const float* deltas) {
  auto& shared = aligned_shared_memory<QueryLayout<kDim>>();
  unsigned pairs = 0;
  unsigned index = 0;

  const auto produce = [&] {
    for_my_pairs(op.tiles, op.heads.query, [&](const Tile& tile, int head) {
      const auto kept = shared.kept.reserve(pairs++);
      kept.item.start_copy(kept.filled, op, {qkv, d_out, deltas}, tile.first_row, tile.rows, head);
      const KeyBlocks blocks(op, tile);
      const int kv_head = head / op.heads.group();
      for (int block = blocks.first; block < blocks.end; ++block) {
        const auto slot = shared.streamed.reserve(index++);
        slot.item.start_copy(slot.filled, op, qkv, tile.first_row - tile.first_position + block * kKeyBlock,
                             kv_head);
      }
    });
  };

  const auto consume = [&](int group) {
    const int my_first = 16 * wave_index();
    const Turns turns(group);
    for_my_pairs(op.tiles, op.heads.query, [&](const Tile& tile, int head) {
      const KeyBlocks blocks(op, tile);
      const auto& kept = shared.kept.receive(pairs);
      const auto log_sums =
          each<2>([&](int i) { return kept.statistics.log_sums[my_first + Scores::row(i)]; });
      const auto row_deltas =
          each<2>([&](int i) { return kept.statistics.deltas[my_first + Scores::row(i)]; });

      WarpTile<16, kDim> d_queries{};
      for (int block = blocks.first; block < blocks.end; ++block) {
        const auto& other = shared.streamed.receive(index);
        Scores scores;
        Scores d_weights;
        start_both(turns, group, scores, kept.queries, other.keys, d_weights, kept.d_out, other.values);
        await_products<1>(scores);
        mask_keys(scores, block * kKeyBlock, op.window,
                  [&](int row) { return tile.first_position + my_first + row; });
        scores.for_each([&](float& score, int i, int) { score = weight_of(score, op.scale, log_sums[i]); });
        await_products<0>(d_weights);
        if (block + 1 == blocks.end) shared.kept.release(pairs++);

        scores.for_each(
            [&](float& weight, int i, int j) { weight *= d_weights.values[i][j] - row_deltas[i]; });
        Fragments d_scores(scores);
        begin_products(d_queries, d_scores);
        start_mix_rows(d_queries, d_scores, other.keys);
        commit_products();
        await_products<0>(d_queries, d_scores);
        shared.streamed.release(index++);
      }
      store_gradient(d_queries, op.scale, shared.staging, op, tile, op.query_column(head));
    });
  };
  specialise<kProducerRegisters>(produce, consume, shared.kept, shared.streamed);
}

template <int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    key_value_grad(const __grid_constant__ Operands op, const __grid_constant__ TensorMap keys,
                   const __grid_constant__ TensorMap qkv, const __grid_constant__ TensorMap d_out,
                   const float* deltas) {
  constexpr int kQueries = KeyLayout<kDim>::kQueries;
  auto& shared = aligned_shared_memory<KeyLayout<kDim>>();
  const int heads_in_group = op.heads.group();
  unsigned pairs = 0;
  unsigned index = 0;

  const auto produce = [&] {
    for_my_pairs(op.tiles, op.heads.kv, [&](const Tile& tile, int kv_head) {
      const auto kept = shared.kept.reserve(pairs++);
      kept.item.start_copy(kept.filled, op, keys, tile.first_row, kv_head);
      const int end_row = tile.first_row + op.queries_seeing(tile);
      for (int row = tile.first_row; row < end_row; row += kQueries) {
        for (int head = kv_head * heads_in_group; head < (kv_head + 1) * heads_in_group; ++head) {
          const auto slot = shared.streamed.reserve(index++);
          slot.item.start_copy(slot.filled, op, {qkv, d_out, deltas}, row, end_row - row, head);
        }
      }
    });
  };

  const auto consume = [&](int group) {
    const Turns turns(group);
    for_my_pairs(op.tiles, op.heads.kv, [&](const Tile& tile, int kv_head) {
      const int queries = op.queries_seeing(tile);
      const auto& kept = shared.kept.receive(pairs);
      WarpTile<16, kDim> d_keys{};
      WarpTile<16, kDim> d_values{};
      for (int first = 0; first < queries; first += kQueries) {
#pragma unroll 1
        for (int head = 0; head < heads_in_group; ++head) {
          const auto& other = shared.streamed.receive(index);
          WarpTile<16, kQueries> scores;
          WarpTile<16, kQueries> d_weights;
          start_both(turns, group, scores, kept.keys, other.queries, d_weights, kept.values, other.d_out);
          await_products<1>(scores);
          mask_queries(scores, first - 16 * wave_index(), queries - first, op.window);
          scores.for_each([&](float& score, int, int j) {
            score = weight_of(score, op.scale, other.statistics.log_sums[scores.col(j)]);
          });
          await_products<0>(d_weights);

          d_weights.for_each([&](float& d_weight, int i, int j) {
            d_weight = scores.values[i][j] * (d_weight - other.statistics.deltas[scores.col(j)]);
          });
          Fragments weights(scores);
          Fragments d_scores(d_weights);
          begin_products(d_values, weights, d_keys, d_scores);
          start_mix_rows(d_values, weights, other.d_out);
          start_mix_rows(d_keys, d_scores, other.queries);
          commit_products();
          await_products<0>(d_values, weights, d_keys, d_scores);
          shared.streamed.release(index++);
        }
      }
      shared.kept.release(pairs++);
      store_gradient(d_keys, op.scale, shared.staging, op, tile, op.key_column(kv_head));
      store_gradient(d_values, 1, shared.staging, op, tile, op.value_column(kv_head));
    });
  };
  specialise<kProducerRegisters>(produce, consume, shared.kept, shared.streamed);
}

template <int kDim>
Kernel bind_gradient(const Device& device, const AttentionGrad& op) {
  constexpr int kQueries = KeyLayout<kDim>::kQueries;
  return attention_gradient(
      device, op,
      bind_kernel("wgmma_attention_grad", device, query_grad<kDim>,
                  persistent_grid<QueryLayout<kDim>>(device), op,
                  BoxTile<Tile::kRows, kDim>::boxes_of(op.qkv),
                  BoxTile<Tile::kRows, kDim>::boxes_of(op.d_out), Workspace{}),
      bind_kernel("key_value_grad", device, key_value_grad<kDim>, persistent_grid<KeyLayout<kDim>>(device),
                  op, BoxTile<kKeyBlock, kDim>::boxes_of(op.qkv), BoxTile<kQueries, kDim>::boxes_of(op.qkv),
                  BoxTile<kQueries, kDim>::boxes_of(op.d_out), Workspace{}));
}

}  // namespace

Kernel prepare_wgmma_attention(const Device& device, const AttentionGrad& op) {
  return op.heads.dim == 64 ? bind_gradient<64>(device, op) : bind_gradient<128>(device, op);
}

}  // namespace tonic::gpu
