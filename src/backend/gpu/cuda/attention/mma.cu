// Flash attention and its gradient on mma.sync, for the head dimensions that the wgmma kernels lack: any
// multiple of eight up to 128, padded with zeros. A block keeps 128 rows in shared memory, 16 for each warp,
// and streams the other side past them.

#include "backend/gpu/cuda/attention/grad.cuh"
#include "backend/gpu/cuda/kernels.h"
#include "backend/gpu/cuda/ptx/mma.cuh"
#include "backend/gpu/kernels/packed_queries.cuh"

namespace tonic::gpu {
namespace {

constexpr int kThreads = Tile::kRows / 16 * kWave;
constexpr int kStages = 2;
constexpr int kGradBlock = 64;  // The gradient holds more tiles, so it takes narrower ones.

template <class T, int kCount, int kDim>
struct KeyBlock {
  SharedRow<kDim, T> keys[kCount];
  SharedRow<kDim, T> values[kCount];

  // Positions from `end` on become zeros, whatever their slots in the cache hold.
  __device__ __forceinline__ void start_copy(const KeysAndValues<T>& source, int first, int end, int dim) {
    const int count = max(end - first, 1);
    copy_rows<kThreads>(keys, count, dim, [&](int row) { return source.key(first + row); });
    copy_rows<kThreads>(values, count, dim, [&](int row) { return source.value(first + row); });
  }
};

template <class T, int kCount, int kDim>
struct QueryBlock {
  SharedRow<kDim, T> queries[kCount];
  SharedRow<kDim, T> d_out[kCount];
  QueryStatistics<kCount> statistics;

  __device__ __forceinline__ void start_copy(const AttentionGradOperands<T>& op, int first_row, int count,
                                             int head) {
    const int dim = op.heads.dim;
    const HeadRows<T> source = op.q.from(first_row, head);
    copy_rows<kThreads>(queries, count, dim, [&](int row) { return source[row]; });
    copy_rows<kThreads>(d_out, count, dim, [&](int row) { return op.d_out[first_row + row] + head * dim; });
    if (threadIdx.x < kCount) statistics.start_copy(threadIdx.x, op.statistics[head] + first_row, count);
  }
};

template <class Kept, class Streamed>
struct Layout {
  Kept kept;
  Streamed stages[kStages];
};

template <class T, int kDim>
using ForwardLayout = Layout<SharedRow<kDim, T>[Tile::kRows], KeyBlock<T, kKeyBlock, kDim>>;
template <class T, int kDim>
using QueryLayout = Layout<QueryBlock<T, Tile::kRows, kDim>, KeyBlock<T, kGradBlock, kDim>>;
template <class T, int kDim>
using KeyLayout = Layout<KeyBlock<T, Tile::kRows, kDim>, QueryBlock<T, kGradBlock, kDim>>;

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) forward(const __grid_constant__ AttentionOperands<T> op) {
  begin_kernel();
  auto& shared = shared_memory<ForwardLayout<T, kDim>>();
  SharedRow<kDim, T>* my_rows = shared.kept + 16 * wave_index();

  for_my_queries<Tile::kRows>(op, [&](const PackedQueries<T>& queries) {
    const PackedQueries<T> mine = queries.from(16 * wave_index());
    const KeysAndValues<T> source = op.keys_and_values(queries.tile, queries.kv_head);
    const Span keys = queries.keys_seen(Tile::kRows);
    __syncthreads();
    copy_rows<kThreads>(shared.kept, queries.count(), op.heads.dim,
                        [&](int row) { return queries.query(row); });

    OnlineSoftmax softmax(op.scale);
    WarpTile<16, kDim> mixed{};
    pipeline<kStages>(
        blocks_of(keys).first, blocks_of(keys).end,
        [&](int block, int stage) {
          shared.stages[stage].start_copy(source, block * kKeyBlock, keys.end, op.heads.dim);
        },
        [&](int block, int stage) {
          if (mine.count() <= 0) return;
          Scores scores = dot_rows<kKeyBlock>(load_left(my_rows), rows_from(shared.stages[stage].keys));
          mask_keys(scores, op, queries.tile, block * kKeyBlock, [&](int row) { return mine.place(row); });
          softmax.weigh(scores);
          softmax.decay(mixed);
          mix_rows<T>(mixed, scores, rows_from(shared.stages[stage].values));
        });

    softmax.finish(
        mixed, [&](int row) { return op.sink(mine.head(row)); },
        [&](int row, float log_sum) { mine.report(row, log_sum); });
    store_rows(mixed, my_rows, mine.count(), op.heads.dim, [&](int row) { return mine.output(row); });
  });
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) query_grad(const __grid_constant__ AttentionGradOperands<T> op) {
  begin_kernel();
  auto& shared = shared_memory<QueryLayout<T, kDim>>();
  const int head = blockIdx.x;
  const int my_first = 16 * wave_index();

  op.tiles.for_mine([&](const Tile& tile) {
    const KeysAndValues<T> source = op.keys_and_values(tile, head / op.heads.group());
    const Span keys = op.keys_seen(tile, 0, tile.rows);
    __syncthreads();
    shared.kept.start_copy(op, tile.first_row, tile.rows, head);

    WarpTile<16, kDim> d_queries{};
    pipeline<kStages>(
        blocks_of<kGradBlock>(keys).first, blocks_of<kGradBlock>(keys).end,
        [&](int block, int stage) {
          shared.stages[stage].start_copy(source, block * kGradBlock, keys.end, op.heads.dim);
        },
        [&](int block, int stage) {
          if (my_first >= tile.rows) return;
          auto scores = dot_rows<kGradBlock>(load_left(shared.kept.queries + my_first),
                                             rows_from(shared.stages[stage].keys));
          const auto d_weights = dot_rows<kGradBlock>(load_left(shared.kept.d_out + my_first),
                                                      rows_from(shared.stages[stage].values));
          mask_keys(scores, op, tile, block * kGradBlock, [&](int row) { return my_first + row; });
          scores.for_each([&](float& score, int i, int j) {
            const auto& [shifts, deltas] = shared.kept.statistics;
            const int query = my_first + scores.row(i);
            score = weight_of(score, op.scale, shifts[query]) * (d_weights.values[i][j] - deltas[query]);
          });
          mix_rows<T>(d_queries, scores, rows_from(shared.stages[stage].keys));
        });

    d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
    store_rows(d_queries, shared.kept.queries + my_first, tile.rows - my_first, op.heads.dim,
               [&](int row) { return op.d_q[tile.first_row + my_first + row] + head * op.heads.dim; });
  });
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads)
    key_value_grad(const __grid_constant__ AttentionGradOperands<T> op) {
  begin_kernel();
  auto& shared = shared_memory<KeyLayout<T, kDim>>();
  const int kv_head = blockIdx.x;
  const int group = op.heads.group();
  const int dim = op.heads.dim;
  const int my_first = 16 * wave_index();

  op.key_tiles.for_mine([&](const Tile& tile) {
    const Span queries = op.queries_seeing(tile, 0, tile.rows);
    const int origin = op.query_origin(tile);
    __syncthreads();
    if (queries.count() > 0) {
      shared.kept.start_copy({op.k.from(tile.first_row, kv_head), op.v.from(tile.first_row, kv_head)}, 0,
                             tile.rows, dim);
    }

    // Step s is head s % group of the (s / group)-th block of queries.
    const auto first_query = [&](int step) { return queries.first + step / group * kGradBlock; };
    WarpTile<16, kDim> d_keys{};
    WarpTile<16, kDim> d_values{};
    pipeline<kStages>(
        0, ceil_div(queries.count(), kGradBlock) * group,
        [&](int step, int stage) {
          shared.stages[stage].start_copy(op, origin + first_query(step), queries.end - first_query(step),
                                          kv_head * group + step % group);
        },
        [&](int step, int stage) {
          if (my_first >= tile.rows) return;
          const auto& other = shared.stages[stage];
          auto scores =
              dot_rows<kGradBlock>(load_left(shared.kept.keys + my_first), rows_from(other.queries));
          weigh_queries(scores, op, tile, my_first, first_query(step), other.statistics);
          mix_rows<T>(d_values, scores, rows_from(other.d_out));

          const auto d_weights =
              dot_rows<kGradBlock>(load_left(shared.kept.values + my_first), rows_from(other.d_out));
          scores.for_each([&](float& weight, int i, int j) {
            weight *= d_weights.values[i][j] - other.statistics.deltas[scores.col(j)];
          });
          mix_rows<T>(d_keys, scores, rows_from(other.queries));
        });

    scale_key_rows(d_keys, op.scale, op, tile, my_first);
    scale_key_rows(d_values, 1, op, tile, my_first);
    store_rows(d_keys, shared.kept.keys + my_first, tile.rows - my_first, dim,
               [&](int row) { return op.d_k[tile.first_row + my_first + row] + kv_head * dim; });
    store_rows(d_values, shared.kept.values + my_first, tile.rows - my_first, dim,
               [&](int row) { return op.d_v[tile.first_row + my_first + row] + kv_head * dim; });
  });
}

}  // namespace

void add_mma_attention(Steps& steps, const Device& device, const AttentionProblem& problem) {
  for_head_type(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    if (!problem.is_gradient()) {
      const dim3 all = packed_blocks(problem, Tile::kRows, Tile::kRows);
      return steps.add(bind_kernel("mma_attention", device, forward<T, kDim>,
                                   {all, kThreads, sizeof(ForwardLayout<T, kDim>)}, problem));
    }
    const auto blocks_for = [&](const HeadTensor& side) {
      return blocks(side.heads, tiles_in_grid(problem, side));
    };
    add_query_statistics(steps, device, problem);
    steps.add(bind_kernel("query_grad", device, query_grad<T, kDim>,
                          {blocks_for(problem.q), kThreads, sizeof(QueryLayout<T, kDim>)}, problem));
    steps.add(bind_kernel("mma_attention_grad", device, key_value_grad<T, kDim>,
                          {blocks_for(problem.k), kThreads, sizeof(KeyLayout<T, kDim>)}, problem));
  });
}

}  // namespace tonic::gpu
