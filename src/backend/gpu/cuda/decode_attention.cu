// Attention for a step in which each sequence has one new token, on mma.sync.
//
// A block takes eight query heads of one KV head, and streams key and value blocks in turn through shared
// memory. So few rows leave only keys and columns to share out: each warp scores a quarter of a block's keys,
// all exchange the scores and run the same softmax, and each mixes a quarter of the values' columns.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/cuda/online_softmax.cuh"
#include "backend/gpu/cuda/packed_queries.cuh"

namespace tonic::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;
constexpr int kRows = 8;

template <int kDim>
struct Layout {
  static constexpr int kStages = kDim == 64 ? 5 : 3;  // Two blocks fit a multiprocessor.

  SharedRow<kDim> queries[16];
  SharedRow<kDim> stages[kStages][kKeyBlock];
  float scores[kRows][kKeyBlock + 8];
};

// The tiles and the page table come from the host and the older keys from earlier steps, so the first of them
// can start towards the cache while this step's projection is still running.
__device__ void prefetch_first_keys(const AttentionOperands<Bf16>& op) {
  constexpr int kKeys = 1024;
  if (blockIdx.y >= *op.tiles.count || blockIdx.x >= op.heads.kv) return;
  const Tile tile = op.tiles.tiles[blockIdx.y];
  const KeysAndValues<Bf16> source = op.keys_and_values(tile, blockIdx.x);
  const int first = op.first_key(tile.first_position);
  for (int key = first + threadIdx.x; key < min(first + kKeys, tile.first_position); key += kThreads) {
    for (int column = 0; column < op.heads.dim; column += 64) {
      prefetch(source.key(key) + column);
      prefetch(source.value(key) + column);
    }
  }
}

template <int kDim>
__global__ void __launch_bounds__(kThreads)
    decode_attention(const __grid_constant__ AttentionOperands<Bf16> op, bool few_blocks) {
  admit_next_kernel();
  if (few_blocks) prefetch_first_keys(op);
  wait_for_earlier_kernels();
  constexpr int kMyKeys = kKeyBlock / kWarps;
  constexpr int kMyColumns = kDim / kWarps;
  auto& shared = shared_memory<Layout<kDim>>();

  for_my_queries<kRows>(op, [&](const PackedQueries& queries) {
    const KeysAndValues<Bf16> source = op.keys_and_values(queries.tile, queries.kv_head);
    const int seen = queries.position(kRows - 1) + 1;
    const int my_position = queries.position(Scores::row(0));
    __syncthreads();
    copy_rows<kThreads>(shared.queries, min(queries.count(), kRows), op.heads.dim,
                        [&](int row) { return queries.query(row); });

    // Even steps bring a block's keys and odd steps its values.
    const auto load = [&](int step, int stage) {
      const int first = step / 2 * kKeyBlock;
      copy_rows<kThreads>(shared.stages[stage], seen - first, op.heads.dim, [&](int row) {
        return step % 2 == 0 ? source.key(first + row) : source.value(first + row);
      });
    };
    OnlineSoftmax<1> softmax(op.scale);
    WarpTile<16, kMyColumns> mixed{};
    float* my_row = shared.scores[Scores::row(0)];
    const auto consume = [&](int step, int stage) {
      if (step % 2 == 0) {
        const int first = wave_index() * kMyKeys;
        auto part = dot_rows<kMyKeys>(shared.queries, shared.stages[stage] + first);
        mask(
            part, [&](int) { return my_position - step / 2 * kKeyBlock - first; },
            [&](int) { return op.window; });
        part.for_each([&](float score, int i, int j) {
          if (i == 0) my_row[first + part.col(j)] = score;
        });
      } else {
        Scores scores;
        scores.for_each([&](float& score, int i, int j) { score = i == 0 ? my_row[Scores::col(j)] : 0; });
        softmax.weigh(scores);
        softmax.decay(mixed);
        mix_rows(mixed, scores, shared.stages[stage], wave_index() * kMyColumns);
      }
    };
    pipeline<Layout<kDim>::kStages>(op.first_key(queries.position(0)) / kKeyBlock * 2,
                                    ceil_div(seen, kKeyBlock) * 2, load, consume);

    softmax.finish(
        mixed, [&](int row) { return op.sink(queries.head(row)); },
        [&](int row, float log_sum) {
          if (wave_index() == 0) queries.report(row, log_sum);
        });
    Bf16* output = queries.output(Scores::row(0));
#pragma unroll
    for (int j = 0; j < mixed.kMyCols; j += 2) {
      const int column = wave_index() * kMyColumns + mixed.col(j);
      if (Scores::row(0) < queries.count() && column < op.heads.dim) {
        store(output + column, Floats<2>{mixed.values[0][j], mixed.values[0][j + 1]});
      }
    }
  });
}

}  // namespace

Kernel prepare_decode_attention(const Device& device, const Attention& op) {
  const dim3 grid = packed_blocks(op, 1, kRows);
  const bool narrow = op.heads.dim <= 64;
  const int shared_bytes = narrow ? sizeof(Layout<64>) : sizeof(Layout<128>);
  return bind_kernel("decode_attention", device, narrow ? decode_attention<64> : decode_attention<128>,
                     {grid, kThreads, shared_bytes}, op, grid.x * grid.y <= device.multiprocessors / 2);
}

}  // namespace tonic::gpu
