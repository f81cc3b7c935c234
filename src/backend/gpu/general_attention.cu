// Attention and its gradient in plain float arithmetic, for any head dimension. A wave takes one row of one
// head. Lanes take a key each to find the weights, then a few dimensions each to mix the keys' rows in order.

#include <cfloat>

#include "backend/gpu/attention.cuh"
#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kBlocksPerTile = Tile::kRows / kWaves;

template <class T>
__device__ float dot(const T* a, const T* b, int dim) {
  float sum = 0;
  for (int d = 0; d < dim; ++d) sum = fmaf(static_cast<float>(a[d]), static_cast<float>(b[d]), sum);
  return sum;
}

// out = the sum over i < count of weight(i) * row(i)
template <class T, class Weight, class Row>
__device__ void mix(T* out, int dim, int count, Weight weight, Row row) {
  constexpr int kEach = 4;
  for (int first_dim = lane_index(); first_dim - lane_index() < dim; first_dim += kEach * kWave) {
    float sums[kEach] = {};
    for (int first = 0; first < count; first += kWave) {
      const float mine = first + lane_index() < count ? weight(first + lane_index()) : 0;
      for (int i = 0; i < min(kWave, count - first); ++i) {
        const float factor = __uint_as_float(shuffle(__float_as_uint(mine), i));
        const T* source = row(first + i) + first_dim;
        for (int j = 0; j < kEach; ++j) {
          if (first_dim + j * kWave < dim)
            sums[j] = fmaf(factor, static_cast<float>(source[j * kWave]), sums[j]);
        }
      }
    }
    for (int j = 0; j < kEach; ++j) {
      if (first_dim + j * kWave < dim) out[first_dim + j * kWave] = static_cast<T>(sums[j]);
    }
  }
}

// Calls visit(tile, head, row, position) for each of this wave's rows.
template <class Visit>
__device__ void for_my_rows(const TileList& tiles, Visit visit) {
  const int place = blockIdx.x % kBlocksPerTile * kWaves + wave_index();
  tiles.for_mine([&](const Tile& tile) {
    if (place < tile.rows)
      visit(tile, blockIdx.x / kBlocksPerTile, tile.first_row + place, tile.first_position + place);
  });
}

template <class T>
__global__ void attend(AttentionOperands<T> op) {
  begin_kernel();
  const int dim = op.heads.dim;
  for_my_rows(op.tiles, [&](const Tile& tile, int head, int row, int position) {
    const KeysAndValues<T> seen = op.keys_and_values(tile, head / op.heads.group());
    const int first = op.first_key(position);
    const int count = position + 1 - first;
    const auto score = [&](int i) {
      return op.scale * dot(op.qkv[row] + op.query_column(head), seen.key(first + i), dim);
    };

    float largest = -FLT_MAX;
    float sum = 0;
    for (int i = lane_index(); i < count; i += kWave) {
      const float value = score(i);
      const float raised = fmaxf(largest, value);
      sum = fmaf(sum, expf(largest - raised), expf(value - raised));
      largest = raised;
    }
    const float row_largest = fmaxf(wave_reduce(largest, Max{}), op.sink(head));
    const float row_sum =
        wave_reduce(sum * expf(largest - row_largest), Sum{}) + expf(op.sink(head) - row_largest);

    if (op.log_sums && lane_index() == 0) op.log_sums[row][head] = row_largest + logf(row_sum);
    mix(
        op.out[row] + op.query_column(head), dim, count,
        [&](int i) { return expf(score(i) - row_largest) / row_sum; },
        [&](int i) { return seen.value(first + i); });
  });
}

// One query and one key, by their rows in the batch.
template <class T>
struct Pair {
  const AttentionGradOperands<T>& op;
  int head;
  int query_row;
  int key_row;

  __device__ const T* query() const { return op.qkv[query_row] + op.query_column(head); }
  __device__ const T* d_out() const { return op.d_out[query_row] + op.query_column(head); }
  __device__ const T* key() const { return op.qkv[key_row] + op.key_column(head / op.heads.group()); }

  __device__ float weight() const {
    return expf(op.scale * dot(query(), key(), op.heads.dim) - op.log_sums[query_row][head]);
  }

  __device__ float d_score(float delta) const {
    return op.scale * weight() * (dot(d_out(), key() + op.heads.kv_width(), op.heads.dim) - delta);
  }
};

template <class T>
__global__ void query_grad(AttentionGradOperands<T> op, const float* deltas) {
  begin_kernel();
  for_my_rows(op.tiles, [&](const Tile&, int head, int row, int position) {
    const int column = op.query_column(head);
    const float delta = deltas[int64_t{row} * op.heads.query + head];
    const int count = min(position + 1, op.window);
    const auto pair = [&](int i) { return Pair<T>{op, head, row, row - i}; };
    mix(
        op.d_qkv[row] + column, op.heads.dim, count, [&](int i) { return pair(i).d_score(delta); },
        [&](int i) { return pair(i).key(); });
  });
}

template <class T>
__global__ void key_value_grad(AttentionGradOperands<T> op, const float* deltas) {
  begin_kernel();
  const int group = op.heads.group();
  for_my_rows(op.tiles, [&](const Tile& tile, int kv_head, int row, int position) {
    const int count = min(tile.end_position - position, op.window) * group;
    const auto pair = [&](int i) { return Pair<T>{op, kv_head * group + i % group, row + i / group, row}; };
    const auto d_score = [&](int i) {
      return pair(i).d_score(deltas[int64_t{pair(i).query_row} * op.heads.query + pair(i).head]);
    };
    mix(op.d_qkv[row] + op.key_column(kv_head), op.heads.dim, count, d_score,
        [&](int i) { return pair(i).query(); });
    mix(
        op.d_qkv[row] + op.value_column(kv_head), op.heads.dim, count,
        [&](int i) { return pair(i).weight(); }, [&](int i) { return pair(i).d_out(); });
  });
}

constexpr int kLanesInHead = 8;

template <class T, int N>
__global__ void find_deltas(const T* d_out, const T* out, int64_t count, int dim, float* deltas) {
  begin_kernel();
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanesInHead;
  float sum = 0;
  for (int d = threadIdx.x % kLanesInHead * N; index < count && d < dim; d += kLanesInHead * N) {
    sum = add_dot(sum, load<N>(d_out + index * dim + d), load<N>(out + index * dim + d));
  }
  sum = wave_reduce<kLanesInHead>(sum, Sum{});
  if (index < count && threadIdx.x % kLanesInHead == 0) deltas[index] = sum;
}

Grid grid_for(int heads, int64_t tiles) { return {blocks(heads * kBlocksPerTile, tiles), kWaves * kWave}; }

}  // namespace

Kernel attention_gradient(const Device& device, const AttentionGrad& op, Kernel queries, Kernel keys) {
  const int64_t count = op.log_sums.count();
  const Grid grid{blocks(ceil_div(count * kLanesInHead, kWaves * kWave)), kWaves * kWave};
  Kernel deltas = for_packing(op.out.dtype, op.heads.dim, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel(queries.name, device, find_deltas<T, N>, grid, op.d_out, op.out, count, op.heads.dim,
                       Workspace{});
  });
  return in_turn(op.log_sums.bytes(), {std::move(deltas), std::move(queries), std::move(keys)});
}

Kernel prepare(const Device& device, const Attention& op) {
  const int64_t tiles = tiles_in_grid(op.tiles, op.out.rows, static_cast<bool>(op.cache));
  return for_dtype(op.out.dtype, [&]<class T>(T) {
    return bind_kernel("general_attention", device, attend<T>, grid_for(op.heads.query, tiles), op);
  });
}

Kernel prepare(const Device& device, const AttentionGrad& op) {
  const int64_t tiles = tiles_in_grid(op.tiles, op.out.rows, false);
  return for_dtype(op.out.dtype, [&]<class T>(T) {
    return attention_gradient(device, op,
                              bind_kernel("general_attention_grad", device, query_grad<T>,
                                          grid_for(op.heads.query, tiles), op, Workspace{}),
                              bind_kernel("key_value_grad", device, key_value_grad<T>,
                                          grid_for(op.heads.kv, tiles), op, Workspace{}));
  });
}

}  // namespace tonic::gpu
