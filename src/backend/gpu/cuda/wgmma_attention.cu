// Flash attention on wgmma for head dimensions 64 and 128, for training and prefill. Each block's scores are
// started together with the block before's product with the values, so that a warpgroup uses the tensor cores
// in one turn.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/page_copy.cuh"
#include "backend/gpu/cuda/wgmma_attention.cuh"

namespace tonic::gpu {
namespace {

using Operands = AttentionOperands<Bf16>;

template <int kDim>
struct Layout {
  using Block = BoxTile<kKeyBlock, kDim>;
  using Blocks = Channel<Block, kDim == 64 ? 4 : 2>;

  Channel<BoxTile<Tile::kRows, kDim>, 2> queries;
  Blocks keys;
  Blocks values;
  Staging staging;
};

template <class Slot>
__device__ void copy_from_batch(Slot slot, const TensorMap& qkv, int row, int column) {
  if (lane_index() != 0) return;
  slot.filled.arrive_expecting(sizeof slot.item);
  slot.item.start_copy(qkv, row, column, slot.filled);
}

// The first producer warp brings queries and keys, and the second values.
template <int kDim>
__device__ __forceinline__ void produce(Layout<kDim>& shared, const Operands& op, const TensorMap& qkv,
                                        const TensorMap& cache) {
  const bool brings_values = wave_index() > kConsumerWarps;
  unsigned pairs = 0;
  unsigned index = 0;
  for_my_pairs(op.tiles, op.heads.query, [&](const Tile& tile, int head) {
    if (!brings_values)
      copy_from_batch(shared.queries.reserve(pairs++), qkv, tile.first_row, op.query_column(head));
    const int kv = head / op.heads.group() + (brings_values ? op.heads.kv : 0);
    const KeyBlocks blocks(op, tile);
    for (int block = blocks.first; block < blocks.end; ++block) {
      const auto slot = (brings_values ? shared.values : shared.keys).reserve(index++);
      if (op.cache) {
        copy_pages<kDim>(slot, op, cache, tile, block, kv);
      } else {
        copy_from_batch(slot, qkv, tile.first_row - tile.first_position + block * kKeyBlock,
                        op.key_column(kv));
      }
      __syncwarp();
    }
  });
}

template <int kDim>
__device__ __forceinline__ void consume(Layout<kDim>& shared, const Operands& op, int group) {
  const int my_first = 16 * wave_index();
  const Turns turns(group);
  unsigned pairs = 0;
  unsigned index = 0;
  for_my_pairs(op.tiles, op.heads.query, [&](const Tile& tile, int head) {
    const KeyBlocks blocks(op, tile);
    const float sink = op.sink(head);
    const auto& queries = shared.queries.receive(pairs);
    OnlineSoftmax softmax(op.scale);
    WarpTile<16, kDim> mixed{};

    const auto start_scores = [&](Scores& scores) {
      const auto& keys = shared.keys.receive(index);
      turns.take();
      begin_products(scores);
      start_dot_rows(scores, queries, group * kGroupRows, keys);
      commit_products();
    };
    const auto weigh = [&](Scores& scores, int block) {
      shared.keys.release(index);
      mask_keys(scores, block * kKeyBlock, op.window,
                [&](int row) { return tile.first_position + my_first + row; });
      softmax.weigh(scores);
    };
    const auto start_mixing = [&](Fragments<16, kKeyBlock>& weights) {
      softmax.decay(mixed);
      const auto& values = shared.values.receive(index - 1);
      begin_products(mixed, weights);
      start_mix_rows(mixed, weights, values);
      commit_products();
    };

    Scores first_scores;
    start_scores(first_scores);
    turns.pass();
    await_products<0>(first_scores);
    weigh(first_scores, blocks.first);
    Fragments weights(first_scores);
    ++index;

    for (int block = blocks.first + 1; block < blocks.end; ++block, ++index) {
      Scores scores;
      start_scores(scores);
      start_mixing(weights);
      turns.pass();
      await_products<1>(scores);
      weigh(scores, block);
      await_products<0>(mixed, weights, scores);
      shared.values.release(index - 1);
      weights = Fragments(scores);
    }

    shared.queries.release(pairs++);
    start_mixing(weights);
    await_products<0>(mixed, weights);
    shared.values.release(index - 1);

    const int first_row = tile.first_row + my_first;
    softmax.finish(
        mixed, [&](int) { return sink; },
        [&](int row, float log_sum) {
          if (op.log_sums && my_first + row < tile.rows) op.log_sums[first_row + row][head] = log_sum;
        });
    store_rows(mixed, shared.staging[wave_index()], tile.rows - my_first, kDim,
               [&](int row) { return op.out[first_row + row] + head * kDim; });
  });
}

template <int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    forward(const __grid_constant__ Operands op, const __grid_constant__ TensorMap qkv,
            const __grid_constant__ TensorMap cache) {
  auto& shared = aligned_shared_memory<Layout<kDim>>();
  specialise<56, 2>([&] { produce(shared, op, qkv, cache); }, [&](int group) { consume(shared, op, group); },
                    shared.queries, shared.keys, shared.values);
}

template <int kDim>
Kernel bind_forward(const Device& device, const Attention& op) {
  const BoxesOf batch = BoxTile<Tile::kRows, kDim>::boxes_of(op.qkv);
  return bind_kernel("wgmma_attention", device, forward<kDim>, persistent_grid<Layout<kDim>>(device), op,
                     batch, op.cache ? page_boxes(op.cache, kDim) : batch);
}

}  // namespace

Kernel prepare_wgmma_attention(const Device& device, const Attention& op) {
  return op.heads.dim == 64 ? bind_forward<64>(device, op) : bind_forward<128>(device, op);
}

}  // namespace tonic::gpu
