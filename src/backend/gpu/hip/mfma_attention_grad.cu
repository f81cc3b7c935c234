// Attention's gradient, as the two kernels of AttentionGradOperands. In both, a block of eight waves keeps
// one head of a Tile, 16 rows for each wave, and sums over the other side's blocks in order. The second needs
// its queries and d_out both ways round, which is all 64 KB of LDS.

#include "backend/gpu/hip/attention_tiles.cuh"
#include "backend/gpu/hip/mfma_kernels.h"

namespace tonic::gpu {
namespace {

constexpr int kThreads = Tile::kRows / kMfmaLines * kWave;

__device__ __forceinline__ float weight_of(float score, float scale, float shift) {
  return fast_exp2(fmaf(score, scale * kLog2E, shift));
}

// This wave's lines in a tile. Those past its end repeat the last.
struct WaveLines {
  int first;
  int rows;

  __device__ explicit WaveLines(const Tile& tile)
      : first(uniform(wave_index()) * kMfmaLines), rows(tile.rows) {}

  __device__ int count() const { return min(rows - first, kMfmaLines); }
  __device__ int place(int line) const { return min(first + line, rows - 1); }
};

template <class T, int kDim>
struct KeyBlock {
  DottedRows<T, kDim> keys;
  DottedRows<T, kDim> values;
  MixedRows<T, kDim> mixed_keys;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) mfma_query_grad(const AttentionGradOperands<T> op) {
  auto& shared = shared_memory<KeyBlock<T, kDim>>();
  const int head = blockIdx.x;
  const int dim = op.heads.dim;

  op.tiles.for_mine([&](const Tile& tile) {
    const WaveLines mine(tile);
    const int row = tile.first_row + mine.place(my_line());
    const Span keys = op.keys_seen(tile, 0, tile.rows);
    const Span my_blocks =
        mine.count() > 0 ? blocks_holding(op.keys_seen(tile, mine.first, mine.count())) : Span{};
    const HeadRows<T> sources[] = {op.k.from(op.key_origin(tile), head / op.heads.group()),
                                   op.v.from(op.key_origin(tile), head / op.heads.group())};
    BlockPair<T, kDim> pair(keys, dim);

    KeptLine<kDim> query;
    KeptLine<kDim> d_out;
    query.load(op.q.at(row, head), dim);
    d_out.load(op.d_out[row] + head * dim, dim);
    const QueryStatistic statistic = op.statistics[head][row];
    Mixture<kDim> d_query;

    pipeline(
        blocks_holding(keys).first, blocks_holding(keys).end,
        [&](int block) {
          if (pair.is_mine())
            pair.fetch(block, [&](int which, int position) { return sources[which][position]; });
        },
        [&] {
          if (!pair.is_mine()) return;
          shared.keys.put(pair[0]);
          shared.mixed_keys.put(pair[0]);
          shared.values.put(pair[1]);
        },
        [&](int block) {
          if (block < my_blocks.first || block >= my_blocks.end) return;
          BlockScores scores;
          BlockScores d_scores;
          shared.keys.dot(&query, &scores);
          mask_keys(scores, op, tile, block, [&](int line) { return mine.place(line); });
          shared.values.dot(&d_out, &d_scores);
          scores.update([&](float score, int) { return weight_of(score, op.scale, statistic.shift); });
          d_scores.update([&](float d_weight, int) { return d_weight - statistic.delta; });
          d_scores.multiply(scores);
          shared.mixed_keys.mix(&d_scores, &d_query);
        });

    d_query.scale(op.scale);
    if (my_line() < mine.count()) d_query.store(op.d_q[row] + head * dim, dim);
  });
}

template <class T, int kDim>
struct QueryBlock {
  DottedRows<T, kDim> queries;
  DottedRows<T, kDim> d_out;
  MixedRows<T, kDim> mixed_queries;
  MixedRows<T, kDim> mixed_d_out;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) mfma_key_value_grad(const AttentionGradOperands<T> op) {
  auto& shared = shared_memory<QueryBlock<T, kDim>>();
  const int kv_head = blockIdx.x;
  const int group = op.heads.group();
  const int dim = op.heads.dim;

  op.key_tiles.for_mine([&](const Tile& tile) {
    const WaveLines mine(tile);
    const int row = tile.first_row + mine.place(my_line());
    const int origin = op.query_origin(tile);
    const Span queries = op.queries_seeing(tile, 0, tile.rows);
    const Span my_blocks =
        mine.count() > 0 ? blocks_holding(op.queries_seeing(tile, mine.first, mine.count())) : Span{};
    const Span seeing_mine = op.is_hidden(row) ? Span{} : op.queries_seeing(tile, mine.place(my_line()));
    const Span seeing_all{op.queries_seeing(tile, mine.place(kMfmaLines - 1)).first,
                          op.queries_seeing(tile, mine.first).end};
    BlockPair<T, kDim> pair(queries, dim);

    KeptLine<kDim> key;
    KeptLine<kDim> value;
    key.load(op.k.at(row, kv_head), dim);
    value.load(op.v.at(row, kv_head), dim);
    Mixture<kDim> d_key;
    Mixture<kDim> d_value;

    // Lane l has the statistic of the block's l-th query, for which LDS has no room.
    QueryStatistic fetched(0, 0);
    QueryStatistic current(0, 0);
    const auto of_query = [](float value, int query) {
      return __uint_as_float(shuffle(__float_as_uint(value), BlockScores::first_row() + query));
    };

    // Step s is head s % group of the (s / group)-th block.
    const auto block_of = [&](int step) { return blocks_holding(queries).first + step / group; };
    pipeline(
        0, blocks_holding(queries).count() * group,
        [&](int step) {
          const int head = kv_head * group + step % group;
          const int position =
              max(min(block_of(step) * kBlockRows + lane_index(), queries.end - 1), queries.first);
          fetched = op.statistics[head][origin + position];
          if (!pair.is_mine()) return;
          const HeadRows<T> q = op.q.from(origin + queries.first, head);
          pair.fetch(block_of(step), [&](int which, int position) {
            return which == 0 ? q[position - queries.first] : op.d_out[origin + position] + head * dim;
          });
        },
        [&] {
          current = fetched;
          if (!pair.is_mine()) return;
          shared.queries.put(pair[0]);
          shared.mixed_queries.put(pair[0]);
          shared.d_out.put(pair[1]);
          shared.mixed_d_out.put(pair[1]);
        },
        [&](int step) {
          const int block = block_of(step);
          if (block < my_blocks.first || block >= my_blocks.end) return;
          BlockScores scores;
          shared.queries.dot(&key, &scores);
          if (op.key_mask != nullptr || !covers(seeing_all, block))
            scores.mask(block * kBlockRows, seeing_mine);
          scores.update([&](float score, int query) {
            return weight_of(score, op.scale, of_query(current.shift, query));
          });
          shared.mixed_d_out.mix(&scores, &d_value);

          BlockScores d_scores;
          shared.d_out.dot(&value, &d_scores);
          d_scores.update(
              [&](float d_weight, int query) { return d_weight - of_query(current.delta, query); });
          d_scores.multiply(scores);
          shared.mixed_queries.mix(&d_scores, &d_key);
        });

    if (my_line() >= mine.count()) return;
    d_key.scale(op.scale);
    d_key.store(op.d_k[row] + kv_head * dim, dim);
    d_value.store(op.d_v[row] + kv_head * dim, dim);
  });
}

}  // namespace

void add_mfma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const auto blocks_for = [&](const HeadTensor& side) {
    return blocks(side.heads, tiles_in_grid(problem, side));
  };
  add_query_statistics(steps, device, problem);
  for_head_type<64, 128>(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    steps.add(bind_kernel("mfma_query_grad", device, mfma_query_grad<T, kDim>,
                          {blocks_for(problem.q), kThreads, sizeof(KeyBlock<T, kDim>)}, problem));
    steps.add(bind_kernel("mfma_attention_grad", device, mfma_key_value_grad<T, kDim>,
                          {blocks_for(problem.k), kThreads, sizeof(QueryBlock<T, kDim>)}, problem));
  });
}

}  // namespace tonic::gpu
