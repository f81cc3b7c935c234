// The gradient of flash attention on mma.sync, as the two kernels that AttentionGradOperands describes.

#include "backend/gpu/cuda/attention/grad.cuh"
#include "backend/gpu/cuda/attention/mma.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {
namespace {

using namespace mma_attention;

constexpr int kStages = 2;

template <class T, int kCount, int kDim>
struct KeyBlock {
  SharedTile<T, kCount, kDim> keys;
  SharedTile<T, kCount, kDim> values;

  __device__ __forceinline__ void start(const KeysAndValues<T>& source, int first, int end, int dim) {
    start_copy(keys, first, end, dim, [&](int key) { return source.keys_from(key); });
    start_copy(values, first, end, dim, [&](int key) { return source.values_from(key); });
  }
};

template <class T, int kCount, int kDim>
struct QueryBlock {
  SharedTile<T, kCount, kDim> queries;
  SharedTile<T, kCount, kDim> d_out;
  QueryStatistics<kCount> statistics;

  // `source` and `first_row` are those of position zero.
  __device__ __forceinline__ void start(const AttentionGradOperands<T>& op, HeadRows<T> source, int first_row,
                                        int head, int first, int end) {
    const int dim = op.heads.dim;
    start_copy(queries, first, end, dim, [&](int query) {
      return HeadRows<T>{source[query], source.stride};
    });
    start_copy(d_out, first, end, dim, [&](int query) {
      return HeadRows<T>{op.d_out[first_row + query] + head * dim, op.d_out.cols};
    });
    if (threadIdx.x < kCount)
      statistics.start_copy(threadIdx.x, op.statistics[head] + first_row + first, end - first);
  }
};

template <class Kept, class Streamed>
struct Layout {
  Kept kept;
  Streamed stages[kStages];
};

// A warp's rows, and how many of the other side it takes at a time.
template <int kDim>
struct Tiling {
  static constexpr int kWarpQueries = 32;
  static constexpr int kStreamedKeys = kDim == 64 ? 64 : 32;
  static constexpr int kWarpKeys = kDim == 64 ? 32 : 16;
  static constexpr int kStreamedQueries = kDim == 64 ? 32 : 64;
  static constexpr int kKeys = kWarps * kWarpKeys;
};

template <class T, int kDim>
using QueryLayout = Layout<QueryBlock<T, Tile::kRows, kDim>, KeyBlock<T, Tiling<kDim>::kStreamedKeys, kDim>>;
template <class T, int kDim>
using KeyLayout =
    Layout<KeyBlock<T, Tiling<kDim>::kKeys, kDim>, QueryBlock<T, Tiling<kDim>::kStreamedQueries, kDim>>;

// A warp has kRows queries.
template <class T, int kRows>
struct QueryPlan {
  KeysAndValues<T> source;
  Seen seen;
  Span keys;  // That the block sees.
  Tile tile;

  __device__ QueryPlan(const AttentionGradOperands<T>& op, const Tile& tile)
      : source(op.keys_and_values(tile, blockIdx.x / op.group)),
        seen(op.keys_seen(tile, kRows * wave_index()), op.keys_seen(tile, kRows * (wave_index() + 1) - 1),
             kRows * wave_index() < tile.rows, op.key_mask != nullptr),
        keys(op.keys_seen(tile, 0, tile.rows)),
        tile(tile) {}
};

// Along the grid's x axis lie the query heads.
template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) query_grad(const __grid_constant__ AttentionGradOperands<T> op) {
  constexpr int kRows = Tiling<kDim>::kWarpQueries;
  constexpr int kKeys = Tiling<kDim>::kStreamedKeys;
  begin_kernel();
  auto& [kept, stages] = shared_memory<QueryLayout<T, kDim>>();
  const int head = blockIdx.x;
  const int my_first = kRows * wave_index();

  for_my_tiles<QueryPlan<T, kRows>>(op, op.tiles, [&](const QueryPlan<T, kRows>& plan) {
    const Tile& tile = plan.tile;
    kept.start(op, op.q.from(tile.first_row, head), tile.first_row, head, 0, tile.rows);

    WarpTile<kRows, kDim> d_queries{};
    const auto load = [&](int block, int stage) {
      stages[stage].start(plan.source, block * kKeys, plan.keys.end, op.heads.dim);
    };
    const auto consume = [&](int block, int stage) {
      if (!plan.seen.any_of(block * kKeys, kKeys)) return;
      auto& [keys, values] = stages[stage];
      auto scores = dot_rows<T, kRows, kKeys, kDim>(kept.queries.from(my_first), keys.from());
      if (!plan.seen.all_of(block * kKeys, kKeys))
        mask_keys(scores, op, tile, block * kKeys, [&](int row) { return opaque(my_first + row); });
      const auto d_weights = dot_rows<T, kRows, kKeys, kDim>(kept.d_out.from(my_first), values.from());
      scores.for_each([&](float& score, int i, int j) {
        const int query = my_first + scores.row(i);
        score = weight_of(score, op.scale, kept.statistics.shifts[query]) *
                (d_weights.values[i][j] - kept.statistics.deltas[query]);
      });
      mix_rows<T>(d_queries, scores, keys.from());
    };
    pipeline<kStages>(blocks_of<kKeys>(plan.keys).first, blocks_of<kKeys>(plan.keys).end, load, consume);

    d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
    store_through(kept.queries, d_queries, tile.rows - my_first, op.heads.dim,
                  [&](int row) { return op.d_q[tile.first_row + my_first + row] + head * op.heads.dim; });
  });
}

// Along the grid's x axis lie the KV heads, once for each part of a tile. A warp has kRows keys.
template <class T, int kRows>
struct KeyPlan {
  Tile tile;
  int kv_head;
  int first_place;  // The block's, in the tile.
  int my_place;
  Span queries;  // That see the block.
  Seen seen;
  int first_row;           // Of those queries.
  HeadRows<T> first_head;  // Likewise.

  __device__ KeyPlan(const AttentionGradOperands<T>& op, const Tile& listed)
      : tile(mirrored(listed)),
        kv_head(blockIdx.x % op.heads.kv),
        first_place(blockIdx.x / op.heads.kv * kWarps * kRows),
        my_place(first_place + kRows * wave_index()),
        queries(op.queries_seeing(tile, first_place, min(kWarps * kRows, tile.rows - first_place))),
        seen(op.queries_seeing(tile, my_place), op.queries_seeing(tile, my_place + kRows - 1),
             my_place < tile.rows,
             /*has_mask=*/false),
        first_row(op.query_origin(tile) + queries.first),
        first_head(op.q.from(first_row, kv_head * op.group)) {}
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads)
    key_value_grad(const __grid_constant__ AttentionGradOperands<T> op) {
  constexpr int kRows = Tiling<kDim>::kWarpKeys;
  constexpr int kQueries = Tiling<kDim>::kStreamedQueries;
  begin_kernel();
  auto& [kept, stages] = shared_memory<KeyLayout<T, kDim>>();
  const int my_first = kRows * wave_index();
  const int dim = op.heads.dim;

  for_my_tiles<KeyPlan<T, kRows>>(op, op.key_tiles, [&](const KeyPlan<T, kRows>& plan) {
    const Tile& tile = plan.tile;
    if (uniformly(plan.first_place >= tile.rows)) return;
    if (plan.queries.count() > 0) {
      kept.start({op.k.from(tile.first_row, plan.kv_head), op.v.from(tile.first_row, plan.kv_head)},
                 plan.first_place, tile.rows, dim);
    }

    // The steps go through a block of queries for each head in the group, and then on to the next block.
    WarpTile<kRows, kDim> d_keys{};
    WarpTile<kRows, kDim> d_values{};
    const auto load = [&](int step, int stage) {
      const int block = op.per_group(step);
      const int head = step - block * op.group;
      const HeadRows<T> source{plan.first_head.first + head * op.q.layout.head, op.q.layout.token};
      stages[stage].start(op, source, plan.first_row, plan.kv_head * op.group + head, block * kQueries,
                          plan.queries.count());
    };
    const auto consume = [&](int step, int stage) {
      const int first = plan.queries.first + op.per_group(step) * kQueries;
      if (!plan.seen.any_of(first, kQueries)) return;
      auto& other = stages[stage];
      auto scores = dot_rows<T, kRows, kQueries, kDim>(kept.keys.from(my_first), other.queries.from());
      if (!plan.seen.all_of(first, kQueries)) mask_queries(scores, op, tile, plan.my_place, first);
      weigh_queries(scores, op.scale, other.statistics);
      const auto d_weights =
          dot_rows<T, kRows, kQueries, kDim>(kept.values.from(my_first), other.d_out.from());
      mix_rows<T>(d_values, scores, other.d_out.from());
      scores.for_each([&](float& weight, int i, int j) {
        weight *= d_weights.values[i][j] - other.statistics.deltas[scores.col(j)];
      });
      mix_rows<T>(d_keys, scores, other.queries.from());
    };
    pipeline<kStages>(0, ceil_div(plan.queries.count(), kQueries) * op.group, load, consume);

    const auto store = [&](auto& gradient, float factor, auto& staging, const Matrix<T>& target) {
      scale_key_rows(gradient, factor, op, tile, plan.my_place);
      T* first = target[tile.first_row + plan.my_place] + plan.kv_head * dim;
      store_through(staging, gradient, tile.rows - plan.my_place, dim,
                    [&](int row) { return first + row * target.cols; });
    };
    store(d_keys, op.scale, kept.keys, op.d_k);
    store(d_values, 1, kept.values, op.d_v);
  });
}

}  // namespace

void add_mma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem) {
  add_query_statistics(steps, device, problem);
  for_head_type(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    const dim3 of_queries = blocks(problem.q.heads, tiles_in_grid(problem, problem.q));
    const dim3 of_keys =
        blocks(problem.k.heads * Tile::kRows / Tiling<kDim>::kKeys, tiles_in_grid(problem, problem.k));
    steps.add(bind_kernel("query_grad", device, query_grad<T, kDim>,
                          {of_queries, kThreads, sizeof(QueryLayout<T, kDim>)}, problem));
    steps.add(bind_kernel("mma_attention_grad", device, key_value_grad<T, kDim>,
                          {of_keys, kThreads, sizeof(KeyLayout<T, kDim>)}, problem));
  });
}

}  // namespace tonic::gpu
