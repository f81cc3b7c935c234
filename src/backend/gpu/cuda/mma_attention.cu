// Flash attention and its gradient on mma.sync, for the head dimensions that the wgmma kernels lack: any
// multiple of eight up to 128, padded with zeros. A block keeps 128 rows in shared memory, 16 for each warp,
// and streams the other side past them.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/cuda/online_softmax.cuh"
#include "backend/gpu/cuda/packed_queries.cuh"

namespace tonic::gpu {
namespace {

using GradOperands = AttentionGradOperands<Bf16>;

constexpr int kThreads = Tile::kRows / 16 * kWave;
constexpr int kStages = 2;
constexpr int kGradBlock = 64;  // The gradient holds more tiles, so it takes narrower ones.

template <int kCount, int kDim>
struct KeyBlock {
  SharedRow<kDim> keys[kCount];
  SharedRow<kDim> values[kCount];

  // Positions from `end` on become zeros, whatever their slots in the cache hold.
  __device__ __forceinline__ void start_copy(const KeysAndValues<Bf16>& source, int first, int end, int dim) {
    copy_rows<kThreads>(keys, end - first, dim, [&](int row) { return source.key(first + row); });
    copy_rows<kThreads>(values, end - first, dim, [&](int row) { return source.value(first + row); });
  }
};

template <int kCount, int kDim>
struct QueryBlock {
  SharedRow<kDim> queries[kCount];
  SharedRow<kDim> d_out[kCount];
  QueryStatistics<kCount> statistics;

  __device__ __forceinline__ void start_copy(const GradOperands& op, const float* deltas, int first_row,
                                             int count, int head) {
    const int column = op.query_column(head);
    copy_rows<kThreads>(queries, count, op.heads.dim,
                        [&](int row) { return op.qkv[first_row + row] + column; });
    copy_rows<kThreads>(d_out, count, op.heads.dim,
                        [&](int row) { return op.d_out[first_row + row] + column; });
    if (threadIdx.x < kCount) statistics.start_copy(threadIdx.x, op, deltas, first_row, count, head);
  }
};

template <class Kept, class Streamed>
struct Layout {
  Kept kept;
  Streamed stages[kStages];
};

template <int kDim>
using ForwardLayout = Layout<SharedRow<kDim>[Tile::kRows], KeyBlock<kKeyBlock, kDim>>;
template <int kDim>
using QueryLayout = Layout<QueryBlock<Tile::kRows, kDim>, KeyBlock<kGradBlock, kDim>>;
template <int kDim>
using KeyLayout = Layout<KeyBlock<Tile::kRows, kDim>, QueryBlock<kGradBlock, kDim>>;

template <int kDim>
__global__ void __launch_bounds__(kThreads) forward(const __grid_constant__ AttentionOperands<Bf16> op) {
  begin_kernel();
  auto& shared = shared_memory<ForwardLayout<kDim>>();
  SharedRow<kDim>* my_rows = shared.kept + 16 * wave_index();

  for_my_queries<Tile::kRows>(op, [&](const PackedQueries& queries) {
    const PackedQueries mine = queries.from(16 * wave_index());
    const KeysAndValues<Bf16> source = op.keys_and_values(queries.tile, queries.kv_head);
    const int seen = queries.position(Tile::kRows - 1) + 1;
    __syncthreads();
    copy_rows<kThreads>(shared.kept, queries.count(), op.heads.dim,
                        [&](int row) { return queries.query(row); });

    OnlineSoftmax softmax(op.scale);
    WarpTile<16, kDim> mixed{};
    pipeline<kStages>(
        op.first_key(queries.position(0)) / kKeyBlock, ceil_div(seen, kKeyBlock),
        [&](int block, int stage) {
          shared.stages[stage].start_copy(source, block * kKeyBlock, seen, op.heads.dim);
        },
        [&](int block, int stage) {
          if (mine.count() <= 0) return;
          Scores scores = dot_rows<kKeyBlock>(load_left(my_rows), rows_from(shared.stages[stage].keys));
          mask_keys(scores, block * kKeyBlock, op.window, [&](int row) { return mine.position(row); });
          softmax.weigh(scores);
          softmax.decay(mixed);
          mix_rows(mixed, scores, rows_from(shared.stages[stage].values));
        });

    softmax.finish(
        mixed, [&](int row) { return op.sink(mine.head(row)); },
        [&](int row, float log_sum) { mine.report(row, log_sum); });
    store_rows(mixed, my_rows, mine.count(), op.heads.dim, [&](int row) { return mine.output(row); });
  });
}

template <int kDim>
__global__ void __launch_bounds__(kThreads)
    query_grad(const __grid_constant__ GradOperands op, const float* deltas) {
  begin_kernel();
  auto& shared = shared_memory<QueryLayout<kDim>>();
  const int head = blockIdx.x;
  const int my_first = 16 * wave_index();

  op.tiles.for_mine([&](const Tile& tile) {
    const KeysAndValues<Bf16> source = op.keys_and_values(tile, head / op.heads.group());
    const int seen = tile.first_position + tile.rows;
    __syncthreads();
    shared.kept.start_copy(op, deltas, tile.first_row, tile.rows, head);

    WarpTile<16, kDim> d_queries{};
    pipeline<kStages>(
        op.first_key(tile.first_position) / kGradBlock, ceil_div(seen, kGradBlock),
        [&](int block, int stage) {
          shared.stages[stage].start_copy(source, block * kGradBlock, seen, op.heads.dim);
        },
        [&](int block, int stage) {
          if (my_first >= tile.rows) return;
          auto scores = dot_rows<kGradBlock>(load_left(shared.kept.queries + my_first),
                                             rows_from(shared.stages[stage].keys));
          const auto d_weights = dot_rows<kGradBlock>(load_left(shared.kept.d_out + my_first),
                                                      rows_from(shared.stages[stage].values));
          mask_keys(scores, block * kGradBlock, op.window,
                    [&](int row) { return tile.first_position + my_first + row; });
          scores.for_each([&](float& score, int i, int j) {
            const auto& [log_sums, row_deltas] = shared.kept.statistics;
            const int query = my_first + scores.row(i);
            score =
                weight_of(score, op.scale, log_sums[query]) * (d_weights.values[i][j] - row_deltas[query]);
          });
          mix_rows(d_queries, scores, rows_from(shared.stages[stage].keys));
        });

    d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
    store_rows(d_queries, shared.kept.queries + my_first, tile.rows - my_first, op.heads.dim,
               [&](int row) { return op.d_qkv[tile.first_row + my_first + row] + op.query_column(head); });
  });
}

template <int kDim>
__global__ void __launch_bounds__(kThreads)
    key_value_grad(const __grid_constant__ GradOperands op, const float* deltas) {
  begin_kernel();
  auto& shared = shared_memory<KeyLayout<kDim>>();
  const int kv_head = blockIdx.x;
  const int group = op.heads.group();
  const int my_first = 16 * wave_index();

  op.tiles.for_mine([&](const Tile& tile) {
    const int queries = op.queries_seeing(tile);
    __syncthreads();
    shared.kept.start_copy(op.keys_and_values(tile, kv_head), tile.first_position,
                           tile.first_position + tile.rows, op.heads.dim);

    // Step s is head s % group of the (s / group)-th block of queries from the tile's first row on.
    WarpTile<16, kDim> d_keys{};
    WarpTile<16, kDim> d_values{};
    pipeline<kStages>(
        0, ceil_div(queries, kGradBlock) * group,
        [&](int step, int stage) {
          const int first = step / group * kGradBlock;
          shared.stages[stage].start_copy(op, deltas, tile.first_row + first, queries - first,
                                          kv_head * group + step % group);
        },
        [&](int step, int stage) {
          if (my_first >= tile.rows) return;
          const int first = step / group * kGradBlock;
          const auto& other = shared.stages[stage];
          auto scores =
              dot_rows<kGradBlock>(load_left(shared.kept.keys + my_first), rows_from(other.queries));
          mask_queries(scores, first - my_first, queries - first, op.window);
          scores.for_each([&](float& score, int, int j) {
            score = weight_of(score, op.scale, other.statistics.log_sums[scores.col(j)]);
          });
          mix_rows(d_values, scores, rows_from(other.d_out));

          const auto d_weights =
              dot_rows<kGradBlock>(load_left(shared.kept.values + my_first), rows_from(other.d_out));
          scores.for_each([&](float& weight, int i, int j) {
            weight *= d_weights.values[i][j] - other.statistics.deltas[scores.col(j)];
          });
          mix_rows(d_keys, scores, rows_from(other.queries));
        });

    d_keys.for_each([&](float& value, int, int) { value *= op.scale; });
    const auto my_row = [&](int row) { return op.d_qkv[tile.first_row + my_first + row]; };
    store_rows(d_keys, shared.kept.keys + my_first, tile.rows - my_first, op.heads.dim,
               [&](int row) { return my_row(row) + op.key_column(kv_head); });
    store_rows(d_values, shared.kept.values + my_first, tile.rows - my_first, op.heads.dim,
               [&](int row) { return my_row(row) + op.value_column(kv_head); });
  });
}

template <int kDim>
Kernel bind_forward(const Device& device, const Attention& op) {
  return bind_kernel("mma_attention", device, forward<kDim>,
                     {packed_blocks(op, Tile::kRows, Tile::kRows), kThreads, sizeof(ForwardLayout<kDim>)},
                     op);
}

template <int kDim>
Kernel bind_gradient(const Device& device, const AttentionGrad& op) {
  const int64_t tiles = tiles_in_grid(op.tiles, op.out.rows, false);
  return attention_gradient(
      device, op,
      bind_kernel("mma_attention_grad", device, query_grad<kDim>,
                  {blocks(op.heads.query, tiles), kThreads, sizeof(QueryLayout<kDim>)}, op, Workspace{}),
      bind_kernel("key_value_grad", device, key_value_grad<kDim>,
                  {blocks(op.heads.kv, tiles), kThreads, sizeof(KeyLayout<kDim>)}, op, Workspace{}));
}

}  // namespace

Kernel prepare_mma_attention(const Device& device, const Attention& op) {
  return op.heads.dim <= 64 ? bind_forward<64>(device, op) : bind_forward<128>(device, op);
}

Kernel prepare_mma_attention(const Device& device, const AttentionGrad& op) {
  return op.heads.dim <= 64 ? bind_gradient<64>(device, op) : bind_gradient<128>(device, op);
}

}  // namespace tonic::gpu
