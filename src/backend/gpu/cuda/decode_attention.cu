// Attention for a step in which each sequence has one new token, on mma.sync, for head dimensions 64 and 128.
//
// A block takes eight query heads of one KV head. Its producer warps stream key and value blocks in turn. So
// few rows leave only keys and columns to share out: each consumer warp scores a quarter of a block's keys,
// all exchange the scores and run the same softmax, and each mixes a quarter of the values' columns.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/cuda/packed_queries.cuh"
#include "backend/gpu/cuda/page_copy.cuh"

namespace tonic::gpu {
namespace {

using Operands = AttentionOperands<Bf16>;

constexpr int kConsumers = 4;
constexpr int kProducers = 2;  // A page is a small copy, and one warp cannot issue them fast enough.
constexpr int kThreads = (kConsumers + kProducers) * kWave;
constexpr int kRows = 8;

template <int kDim>
struct Layout {
  Channel<BoxTile<kKeyBlock, kDim>, kDim == 64 ? 6 : 3> blocks;  // Two layouts fit a multiprocessor.
  float scores[2][kRows][kKeyBlock + 8];                         // For even and odd blocks.
};

// The tiles and the page table come from the host, so the first pages can start towards the L2 cache while
// this step's projection is still running.
template <int kDim>
__device__ void prefetch_first_pages(const Operands& op) {
  if (blockIdx.y >= op.tiles.count() || blockIdx.x >= op.heads.kv) return;
  const Tile tile = op.tiles[blockIdx.y];
  const int page = op.keys_seen(tile, 0).first / kPageTokens + threadIdx.x / 2;
  if (page * kPageTokens >= tile.first_position) return;
  const int head = blockIdx.x + threadIdx.x % 2 * op.heads.kv;
  prefetch_bytes(cached_head(op.cache, kDim, op.page_table[tile.first_page + page], head, 0),
                 kPageTokens * kDim * sizeof(Bf16));
}

template <int kDim>
__device__ __forceinline__ void consume(Layout<kDim>& shared, const Operands& op,
                                        const PackedQueries<>& queries, unsigned& index) {
  constexpr int kMyKeys = kKeyBlock / kConsumers;
  constexpr int kMyColumns = kDim / kConsumers;
  const int my_key = wave_index() * kMyKeys;
  const int my_column = wave_index() * kMyColumns;
  const int my_row = Scores::row(0);
  const Span my_keys = op.keys_seen(queries.tile, queries.place(my_row));
  const float sink = op.sink(queries.head(my_row));

  Fragments<16, kDim> query{};
  const auto* pairs = reinterpret_cast<const uint32_t*>(queries.query(my_row) + Scores::col(0));
#pragma unroll
  for (int j = 0; j < kDim / 8; ++j) query.words[0][j / 2][j % 2 * 2] = pairs[4 * j];

  OnlineSoftmax<1> softmax(op.scale);
  WarpTile<16, kMyColumns> mixed{};
  const Span blocks = blocks_of(op.keys_seen(queries.tile, 0, queries.tile.rows));
  for (int block = blocks.first; block < blocks.end; ++block, index += 2) {
    float* exchanged = shared.scores[index / 2 % 2][my_row];
    const auto& keys = shared.blocks.receive(index);
    auto part =
        dot_rows<kMyKeys>(query, [&](int key, int column) { return &keys.chunk(my_key + key, column); });
    shared.blocks.release(index);
    mask(part, block * kKeyBlock + my_key, [&](int) { return my_keys; });
    part.for_each([&](float score, int i, int j) {
      if (i == 0) exchanged[my_key + part.col(j)] = score;
    });
    asm volatile("bar.sync 1, %0;" ::"n"(kConsumers * kWave) : "memory");

    Scores scores;
    scores.for_each([&](float& score, int i, int j) { score = i == 0 ? exchanged[Scores::col(j)] : 0; });
    softmax.weigh(scores);
    softmax.decay(mixed);
    const auto& values = shared.blocks.receive(index + 1);
    mix_rows(mixed, scores, [&](int key, int column) { return &values.chunk(key, my_column + column); });
    shared.blocks.release(index + 1);
  }

  softmax.finish(
      mixed, [&](int) { return sink; },
      [&](int row, float log_sum) {
        if (wave_index() == 0) queries.report(row, log_sum);
      });
  if (my_row >= queries.count()) return;
#pragma unroll
  for (int j = 0; j < mixed.kMyCols; j += 2) {
    store(queries.output(my_row) + my_column + mixed.col(j),
          Floats<2>{mixed.values[0][j], mixed.values[0][j + 1]});
  }
}

template <int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    decode_attention(const __grid_constant__ Operands op, const __grid_constant__ TensorMap cache,
                     bool few_blocks) {
  auto& shared = aligned_shared_memory<Layout<kDim>>();
  admit_next_kernel();
  if (threadIdx.x == 0) shared.blocks.init(kConsumers * kWave);
  if (threadIdx.x == kWave) prefetch_map(cache);
  if (few_blocks) prefetch_first_pages<kDim>(op);
  __syncthreads();
  wait_for_earlier_kernels();

  unsigned index = 0;
  for_my_queries<kRows>(op, [&](const PackedQueries<>& queries) {
    if (wave_index() < kConsumers) return consume(shared, op, queries, index);
    const Span blocks = blocks_of(op.keys_seen(queries.tile, 0, queries.tile.rows));
    for (int step = 2 * blocks.first; step < 2 * blocks.end; ++step, ++index) {
      if (index % kProducers != wave_index() - kConsumers) continue;
      copy_pages<kDim>(shared.blocks.reserve(index), op, cache, queries.tile, step / 2,
                       queries.kv_head + step % 2 * op.heads.kv);
    }
  });
}

template <int kDim>
Kernel bind_decode(const Device& device, const Attention& op) {
  const AttentionProblem problem = problem_of(op);
  const Grid grid{packed_blocks(problem, 1, kRows), kThreads, sizeof(Layout<kDim>) + kBoxAlignment};
  return bind_kernel("decode_attention", device, decode_attention<kDim>, grid, problem,
                     page_boxes(op.cache, kDim), grid.blocks.x * grid.blocks.y <= device.multiprocessors / 2);
}

}  // namespace

Kernel prepare_decode_attention(const Device& device, const Attention& op) {
  return op.heads.dim == 64 ? bind_decode<64>(device, op) : bind_decode<128>(device, op);
}

}  // namespace tonic::gpu
