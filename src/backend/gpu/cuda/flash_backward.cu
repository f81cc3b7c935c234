// The gradient of flash attention on mma.sync, as the two kernels that AttentionGradOperands describes. A
// block keeps one tile of one head in shared memory, a strip of it for each warp, and streams the other side
// past it.

#include "backend/gpu/cuda/flash.cuh"
#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

using Operands = AttentionGradOperands<Bf16>;

constexpr int kStages = 2;
constexpr int kQueryBlock = 64;

// Strips and steps are as large as the registers allow.
template <int kDim>
struct QueryPass {
  static constexpr int kStrip = kDim <= 64 ? 32 : 16;
  static constexpr int kThreads = Tile::kRows / kStrip * kWave;

  SharedRow<kDim> queries[Tile::kRows];
  SharedRow<kDim> d_out[Tile::kRows];
  KeyBlock<kDim> stages[kStages];
};

template <int kDim>
struct KeyPass {
  static constexpr int kStrip = kDim <= 64 ? 32 : 16;
  static constexpr int kStep = kDim == 64 ? 32 : 64;
  static constexpr int kThreads = Tile::kRows / kStrip * kWave;

  SharedRow<kDim> keys[Tile::kRows];
  SharedRow<kDim> values[Tile::kRows];
  struct {
    SharedRow<kDim> queries[kQueryBlock];
    SharedRow<kDim> d_out[kQueryBlock];
    float log_sums[kQueryBlock];
    float deltas[kQueryBlock];
  } stages[kStages];
};

// a . b, from the four lanes that share a row of a WarpTile.
__device__ __forceinline__ float dot_across_lanes(const Bf16* a, const Bf16* b, int dim) {
  float sum = 0;
  for (int d = lane_index() % 4 * 8; d < dim; d += 32) sum = add_dot(sum, load<8>(a + d), load<8>(b + d));
  return wave_reduce<4>(sum, Sum{});
}

template <int kDim>
__global__ void __launch_bounds__(QueryPass<kDim>::kThreads)
    flash_query_grad(const __grid_constant__ Operands op, float* all_deltas) {
  begin_kernel();
  constexpr int kStrip = QueryPass<kDim>::kStrip;
  constexpr int kThreads = QueryPass<kDim>::kThreads;
  using Scores = WarpTile<kStrip, kKeyBlock>;
  auto& shared = shared_memory<QueryPass<kDim>>();
  const int head = blockIdx.x;
  const int column = op.query_column(head);
  const int dim = op.heads.dim;
  const int my_first = wave_index() * kStrip;
  const float exponent_scale = op.scale * kLog2E;

  op.tiles.for_mine([&](const Tile& tile) {
    __syncthreads();
    copy_rows<kThreads>(shared.queries, tile.rows, dim,
                        [&](int row) { return op.qkv[tile.first_row + row] + column; });
    copy_rows<kThreads>(shared.d_out, tile.rows, dim,
                        [&](int row) { return op.d_out[tile.first_row + row] + column; });

    float shifts[Scores::kMyRows];
    float deltas[Scores::kMyRows];
#pragma unroll
    for (int i = 0; i < Scores::kMyRows; ++i) {
      const int place = my_first + Scores::row(i);
      const int64_t row = tile.first_row + min(place, tile.rows - 1);
      shifts[i] = -op.log_sums[row][head] * kLog2E;
      deltas[i] = dot_across_lanes(op.d_out[row] + column, op.out[row] + column, dim);
      if (Scores::col(0) == 0 && place < tile.rows) all_deltas[row * op.heads.query + head] = deltas[i];
    }

    const KeysAndValues<Bf16> source = op.keys_and_values(tile, head / op.heads.group());
    const int seen = tile.first_position + tile.rows;
    const int my_position = tile.first_position + my_first;
    WarpTile<kStrip, kDim> d_queries;
    pipeline<kStages>(
        op.first_key(tile.first_position) / kKeyBlock, ceil_div(seen, kKeyBlock),
        [&](int block, int stage) { shared.stages[stage].template copy<kThreads>(source, block, seen, dim); },
        [&](int block, int stage) {
          const int lead = my_position - block * kKeyBlock;
          const int nearest = lead - (kKeyBlock - 1);
          const int farthest = lead + kStrip - 1;
          if (my_first >= tile.rows || farthest < 0 || nearest >= op.window) return;
          const KeyBlock<kDim>& other = shared.stages[stage];
          Scores scores = dot_rows<kStrip, kKeyBlock>(shared.queries + my_first, other.keys);
          mask(scores, op.window, nearest, farthest, [&](int query, int key) { return lead + query - key; });
          const Scores d_weights = dot_rows<kStrip, kKeyBlock>(shared.d_out + my_first, other.values);
          scores.for_each([&](float& score, int i, int j) {
            score = fast_exp2(fmaf(score, exponent_scale, shifts[i])) * (d_weights.values[i][j] - deltas[i]);
          });
          mix_rows(d_queries, scores, other.keys);
        });

    d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
    store_rows(d_queries, shared.queries + my_first, tile.rows - my_first, dim,
               [&](int row) { return op.d_qkv[tile.first_row + my_first + row] + column; });
  });
}

// Here the scores are transposed: a row for each key. Queries past the sequence's end are loaded as zeros,
// along with their d_out and delta, so they add nothing.
template <int kDim>
__global__ void __launch_bounds__(KeyPass<kDim>::kThreads)
    flash_key_value_grad(const __grid_constant__ Operands op, const float* deltas) {
  begin_kernel();
  constexpr int kStrip = KeyPass<kDim>::kStrip;
  constexpr int kStep = KeyPass<kDim>::kStep;
  constexpr int kThreads = KeyPass<kDim>::kThreads;
  using Scores = WarpTile<kStrip, kStep>;
  auto& shared = shared_memory<KeyPass<kDim>>();
  const int kv_head = blockIdx.x;
  const int group = op.heads.group();
  const int dim = op.heads.dim;
  const int my_first = wave_index() * kStrip;
  const float exponent_scale = op.scale * kLog2E;

  op.tiles.for_mine([&](const Tile& tile) {
    __syncthreads();
    copy_rows<kThreads>(shared.keys, tile.rows, dim,
                        [&](int row) { return op.qkv[tile.first_row + row] + op.key_column(kv_head); });
    copy_rows<kThreads>(shared.values, tile.rows, dim,
                        [&](int row) { return op.qkv[tile.first_row + row] + op.value_column(kv_head); });

    // Block b is head b % group of the (b / group)-th run of queries from the tile's first row on.
    const int queries = min(tile.end_position - tile.first_position, tile.rows - 1 + op.window);
    const auto load_queries = [&](int block, int stage) {
      auto& target = shared.stages[stage];
      const int head = kv_head * group + block % group;
      const int count = queries - block / group * kQueryBlock;
      const int64_t first = tile.first_row + block / group * kQueryBlock;
      const int column = op.query_column(head);
      copy_rows<kThreads>(target.queries, count, dim, [&](int row) { return op.qkv[first + row] + column; });
      copy_rows<kThreads>(target.d_out, count, dim, [&](int row) { return op.d_out[first + row] + column; });
      if (const int row = threadIdx.x; row < kQueryBlock) {
        const int64_t at = (first + min(row, count - 1)) * op.heads.query + head;
        copy_async<4>(target.log_sums + row, op.log_sums.data + at, row < count);
        copy_async<4>(target.deltas + row, deltas + at, row < count);
      }
    };

    WarpTile<kStrip, kDim> d_keys;
    WarpTile<kStrip, kDim> d_values;
    pipeline<kStages>(0, ceil_div(queries, kQueryBlock) * group, load_queries, [&](int block, int stage) {
      const auto& other = shared.stages[stage];
#pragma unroll 1
      for (int step = 0; step < kQueryBlock; step += kStep) {
        const int lead = block / group * kQueryBlock + step - my_first;
        const int nearest = lead - (kStrip - 1);
        const int farthest = lead + kStep - 1;
        if (my_first >= tile.rows || farthest < 0 || nearest >= op.window) continue;
        Scores scores = dot_rows<kStrip, kStep>(shared.keys + my_first, other.queries + step);
        mask(scores, op.window, nearest, farthest, [&](int key, int query) { return lead + query - key; });
        scores.for_each([&](float& score, int, int j) {
          score = fast_exp2(fmaf(score, exponent_scale, -other.log_sums[step + Scores::col(j)] * kLog2E));
        });
        mix_rows(d_values, scores, other.d_out + step);

        const Scores d_weights = dot_rows<kStrip, kStep>(shared.values + my_first, other.d_out + step);
        scores.for_each([&](float& weight, int i, int j) {
          weight *= d_weights.values[i][j] - other.deltas[step + Scores::col(j)];
        });
        mix_rows(d_keys, scores, other.queries + step);
      }
    });

    d_keys.for_each([&](float& value, int, int) { value *= op.scale; });
    const auto my_row = [&](int row) { return op.d_qkv[tile.first_row + my_first + row]; };
    store_rows(d_keys, shared.keys + my_first, tile.rows - my_first, dim,
               [&](int row) { return my_row(row) + op.key_column(kv_head); });
    store_rows(d_values, shared.values + my_first, tile.rows - my_first, dim,
               [&](int row) { return my_row(row) + op.value_column(kv_head); });
  });
}

template <class Pass>
Grid grid_for(int heads, const AttentionGrad& op) {
  return {blocks(heads, tiles_in_grid(op.tiles, op.out.rows, false)), Pass::kThreads, sizeof(Pass)};
}

}  // namespace

Kernel prepare_flash(const Device& device, const AttentionGrad& op) {
  return for_head_dim(op.heads.dim, [&]<int kDim>(std::integral_constant<int, kDim>) {
    return in_turn(op.log_sums.bytes(),
                   {bind_kernel("flash_grad", device, flash_query_grad<kDim>,
                                grid_for<QueryPass<kDim>>(op.heads.query, op), op, Workspace{}),
                    bind_kernel("flash_key_value_grad", device, flash_key_value_grad<kDim>,
                                grid_for<KeyPass<kDim>>(op.heads.kv, op), op, Workspace{})});
  });
}

}  // namespace tonic::gpu
