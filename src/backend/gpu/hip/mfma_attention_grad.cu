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
  using Head = Strips<kDim>;
  auto& shared = shared_memory<KeyBlock<T, Head::kWidth>>();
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
    BlockPair<T, Head::kWidth> pair(keys, dim);

    KeptLine<Head::kWidth> query;
    KeptLine<Head::kWidth> d_out;
    BlockScores scores;
    BlockScores d_scores;
    const QueryStatistic statistic = op.statistics[head][row];
    Mixture<Head::kWidth> d_query;

    Head::stream(
        blocks_holding(keys),
        [&](int strip) {
          query.load(op.q.at(row, head), dim, strip);
          d_out.load(op.d_out[row] + head * dim, dim, strip);
        },
        [&](int block, int strip) {
          if (pair.is_mine())
            pair.fetch(block, strip, [&](int which, int position) { return sources[which][position]; });
        },
        [&](int strip) {
          if (!pair.is_mine()) return;
          shared.keys.put(pair[0]);
          shared.values.put(pair[1]);
          if (strip == Head::mine()) shared.mixed_keys.put(pair[0]);
        },
        [&](int block, int strip) {
          if (block < my_blocks.first || block >= my_blocks.end) return;
          shared.keys.dot(&query, &scores, strip);
          shared.values.dot(&d_out, &d_scores, strip);
          if (!Head::is_last(strip)) return;
          mask_keys(scores, op, tile, block, [&](int line) { return mine.place(line); });
          scores.update([&](float score, int) { return weight_of(score, op.scale, statistic.shift); });
          d_scores.update([&](float d_weight, int) { return d_weight - statistic.delta; });
          d_scores.multiply(scores);
          shared.mixed_keys.mix(&d_scores, &d_query);
        });

    d_query.scale(op.scale);
    if (my_line() < mine.count()) d_query.store(op.d_q[row] + head * dim, dim, Head::mine());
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
  using Head = Strips<kDim>;
  auto& shared = shared_memory<QueryBlock<T, Head::kWidth>>();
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
    BlockPair<T, Head::kWidth> pair(queries, dim);

    KeptLine<Head::kWidth> key;
    KeptLine<Head::kWidth> value;
    BlockScores scores;
    BlockScores d_scores;
    Mixture<Head::kWidth> d_key;
    Mixture<Head::kWidth> d_value;

    // Lane l has the statistic of the block's l-th query, for which LDS has no room.
    QueryStatistic fetched(0, 0);
    QueryStatistic current(0, 0);
    const auto of_query = [](float value, int query) {
      return __uint_as_float(shuffle(__float_as_uint(value), BlockScores::first_row() + query));
    };

    // Step s is head s % group of the (s / group)-th block.
    const auto block_of = [&](int step) { return blocks_holding(queries).first + step / group; };
    Head::stream(
        {0, blocks_holding(queries).count() * group},
        [&](int strip) {
          key.load(op.k.at(row, kv_head), dim, strip);
          value.load(op.v.at(row, kv_head), dim, strip);
        },
        [&](int step, int strip) {
          const int head = kv_head * group + step % group;
          const int position =
              max(min(block_of(step) * kBlockRows + lane_index(), queries.end - 1), queries.first);
          fetched = op.statistics[head][origin + position];
          if (!pair.is_mine()) return;
          const HeadRows<T> q = op.q.from(origin + queries.first, head);
          pair.fetch(block_of(step), strip, [&](int which, int position) {
            return which == 0 ? q[position - queries.first] : op.d_out[origin + position] + head * dim;
          });
        },
        [&](int strip) {
          current = fetched;
          if (!pair.is_mine()) return;
          shared.queries.put(pair[0]);
          shared.d_out.put(pair[1]);
          if (strip != Head::mine()) return;
          shared.mixed_queries.put(pair[0]);
          shared.mixed_d_out.put(pair[1]);
        },
        [&](int step, int strip) {
          const int block = block_of(step);
          if (block < my_blocks.first || block >= my_blocks.end) return;
          shared.queries.dot(&key, &scores, strip);
          if (Head::kAreSeveral) shared.d_out.dot(&value, &d_scores, strip);
          if (!Head::is_last(strip)) return;
          if (op.key_mask != nullptr || !covers(seeing_all, block))
            scores.mask(block * kBlockRows, seeing_mine);
          scores.update([&](float score, int query) {
            return weight_of(score, op.scale, of_query(current.shift, query));
          });
          shared.mixed_d_out.mix(&scores, &d_value);

          if (!Head::kAreSeveral) shared.d_out.dot(&value, &d_scores, strip);  // Late, to spare registers.
          d_scores.update(
              [&](float d_weight, int query) { return d_weight - of_query(current.delta, query); });
          d_scores.multiply(scores);
          shared.mixed_queries.mix(&d_scores, &d_key);
        });

    if (my_line() >= mine.count()) return;
    d_key.scale(op.scale);
    d_key.store(op.d_k[row] + kv_head * dim, dim, Head::mine());
    d_value.store(op.d_v[row] + kv_head * dim, dim, Head::mine());
  });
}

}  // namespace

void add_mfma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem) {
  add_query_statistics(steps, device, problem);
  for_mfma_head(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    constexpr int kWidth = Strips<kDim>::kWidth;
    const auto blocks_for = [&](const HeadTensor& side) {
      return Strips<kDim>::spread(blocks(side.heads, tiles_in_grid(problem, side)), problem);
    };
    steps.add(bind_kernel("mfma_query_grad", device, mfma_query_grad<T, kDim>,
                          {blocks_for(problem.q), kThreads, sizeof(KeyBlock<T, kWidth>)}, problem));
    steps.add(bind_kernel("mfma_attention_grad", device, mfma_key_value_grad<T, kDim>,
                          {blocks_for(problem.k), kThreads, sizeof(QueryBlock<T, kWidth>)}, problem));
  });
}

}  // namespace tonic::gpu
