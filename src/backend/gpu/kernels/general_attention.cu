// Attention and its gradient without tensor cores, for any head dimension. A wave takes one row of one
// head. Lanes take a key each to find the weights, then a few dimensions each to mix the keys' rows in order.
// In f32, long sums and the weights' exponents are doubles.

#include <cfloat>

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/attention.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kWaves = 8;
constexpr int kBlocksPerTile = Tile::kRows / kWaves;

template <class T>
__device__ Wider<T> widened(auto element) {
  return static_cast<float>(element);
}

template <class T, class Other>
__device__ Wider<T> dot(const T* a, const Other* b, int dim) {
  Wider<T> sum = 0;
  for (int d = 0; d < dim; ++d) sum = fma(widened<T>(a[d]), widened<T>(b[d]), sum);
  return sum;
}

// out = the sum over i < count of weight(i) * row(i)
template <class T, class Weight, class Row>
__device__ void mix(T* out, int dim, int count, Weight weight, Row row) {
  constexpr int kEach = 4;
  for (int first_dim = lane_index(); first_dim - lane_index() < dim; first_dim += kEach * kWave) {
    Wider<T> sums[kEach] = {};
    for (int first = 0; first < count; first += kWave) {
      const float mine = first + lane_index() < count ? weight(first + lane_index()) : 0;
      for (int i = 0; i < min(kWave, count - first); ++i) {
        const Wider<T> factor = __uint_as_float(shuffle(__float_as_uint(mine), i));
        const auto* source = row(first + i) + first_dim;
        for (int j = 0; j < kEach; ++j) {
          if (first_dim + j * kWave < dim) sums[j] = fma(factor, widened<T>(source[j * kWave]), sums[j]);
        }
      }
    }
    for (int j = 0; j < kEach; ++j) {
      if (first_dim + j * kWave < dim)
        out[first_dim + j * kWave] = static_cast<T>(static_cast<float>(sums[j]));
    }
  }
}

// Calls visit(tile, head, place in the tile) for each of this wave's rows.
template <class Visit>
__device__ void for_my_rows(const TileList& tiles, Visit visit) {
  const int place = blockIdx.x % kBlocksPerTile * kWaves + wave_index();
  tiles.for_mine([&](const Tile& tile) {
    if (place < tile.rows) visit(tile, blockIdx.x / kBlocksPerTile, place);
  });
}

template <class T, class Cached>
__global__ void attend(AttentionOperands<T> op) {
  begin_kernel();
  const int dim = op.heads.dim;
  for_my_rows(op.tiles, [&](const Tile& tile, int head, int place) {
    const int row = tile.first_row + place;
    const T* query = op.q.at(row, head);
    const auto source = op.template keys_and_values<Cached>(tile, head / op.heads.group());
    const Span keys = op.keys_seen(tile, place);
    const int first_key_row = op.key_origin(tile) + keys.first;
    const auto score = [&](int i) {
      return op.is_hidden(first_key_row + i) ? -INFINITY
                                             : op.scale * dot(query, source.key(keys.first + i), dim);
    };

    float largest = -FLT_MAX;
    float sum = 0;
    for (int i = lane_index(); i < keys.count(); i += kWave) {
      const Wider<T> value = score(i);
      const float raised = fmaxf(largest, value);
      sum = fmaf(sum, expf(largest - raised), exp(value - raised));
      largest = raised;
    }
    const float row_largest = fmaxf(wave_reduce(largest, Max{}), op.sink(head));
    const float row_sum =
        wave_reduce(sum * expf(largest - row_largest), Sum{}) + expf(op.sink(head) - row_largest);

    if (op.log_sums && lane_index() == 0) op.log_sums[row][head] = row_largest + log(Wider<T>{row_sum});
    mix(
        op.out[row] + head * dim, dim, row_sum == 0 ? 0 : keys.count(),
        [&](int i) { return exp(score(i) - row_largest) / row_sum; },
        [&](int i) { return source.value(keys.first + i); });
  });
}

// One query and one key, by their rows.
template <class T>
struct Pair {
  const AttentionGradOperands<T>& op;
  int head;
  int query_row;
  int key_row;

  __device__ const T* query() const { return op.q.at(query_row, head); }
  __device__ const T* d_out() const { return op.d_out[query_row] + head * op.heads.dim; }
  __device__ const T* key() const { return op.k.at(key_row, head / op.heads.group()); }
  __device__ const T* value() const { return op.v.at(key_row, head / op.heads.group()); }

  __device__ float weight() const {
    if (op.is_hidden(key_row)) return 0;
    return exp(op.scale * dot(query(), key(), op.heads.dim) - op.log_sums[query_row][head]);
  }

  __device__ float d_score() const {
    return op.scale * weight() * (dot(d_out(), value(), op.heads.dim) - op.statistics[head][query_row].delta);
  }
};

template <class T>
__global__ void query_grad(AttentionGradOperands<T> op) {
  begin_kernel();
  const int dim = op.heads.dim;
  for_my_rows(op.tiles, [&](const Tile& tile, int head, int place) {
    const int row = tile.first_row + place;
    const Span keys = op.keys_seen(tile, place);
    const int first_key_row = op.key_origin(tile) + keys.first;
    const auto pair = [&](int i) { return Pair<T>{op, head, row, first_key_row + i}; };
    mix(
        op.d_q[row] + head * dim, dim, keys.count(), [&](int i) { return pair(i).d_score(); },
        [&](int i) { return pair(i).key(); });
  });
}

template <class T>
__global__ void key_value_grad(AttentionGradOperands<T> op) {
  begin_kernel();
  const int dim = op.heads.dim;
  const int group = op.heads.group();
  for_my_rows(op.key_tiles, [&](const Tile& tile, int kv_head, int place) {
    const int row = tile.first_row + place;
    const Span queries = op.queries_seeing(tile, place);
    const int first_query_row = op.query_origin(tile) + queries.first;
    const auto pair = [&](int i) {
      return Pair<T>{op, kv_head * group + i % group, first_query_row + i / group, row};
    };
    mix(
        op.d_k[row] + kv_head * dim, dim, queries.count() * group, [&](int i) { return pair(i).d_score(); },
        [&](int i) { return pair(i).query(); });
    mix(
        op.d_v[row] + kv_head * dim, dim, queries.count() * group, [&](int i) { return pair(i).weight(); },
        [&](int i) { return pair(i).d_out(); });
  });
}

}  // namespace

void add_general_attention(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const auto add = [&](const char* name, const HeadTensor& side, const auto& kernel_for) {
    const Grid grid{blocks(side.heads * kBlocksPerTile, tiles_in_grid(problem, side)), kWaves * kWave};
    steps.add(for_dtype<Dtypes::library>(problem.out.dtype, [&](auto element) {
      return bind_kernel(name, device, kernel_for(element), grid, problem);
    }));
  };
  if (!problem.is_gradient())
    return add("general_attention", problem.q,
               [&]<class T>(T) { return if_fp8(problem.cache) ? attend<T, Fp8> : attend<T, T>; });
  add_query_statistics(steps, device, problem);
  add("query_grad", problem.q, []<class T>(T) { return query_grad<T>; });
  add("general_attention_grad", problem.k, []<class T>(T) { return key_value_grad<T>; });
}

}  // namespace tonic::gpu
