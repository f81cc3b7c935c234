// Flash attention on wgmma for head dimensions 64 and 128, for training and prefill. Each block's scores are
// started together with the block before's product with the values, so that a warpgroup's softmax overlaps
// its own products as well as the other warpgroup's.

#include "backend/gpu/cuda/matrix_kernels.h"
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

// Brings one key block of one cached head, a page for each lane. Pages past the last key become zeros. A last
// page that is not full is copied by hand, because its other slots may hold NaN, which a weight of zero would
// not cancel.
template <int kDim>
__device__ void copy_pages(typename Layout<kDim>::Blocks::Slot slot, const Operands& op,
                           const TensorMap& cache, const Tile& tile, int first_key, int head) {
  constexpr int kPages = kKeyBlock / kPageTokens;
  const int32_t* pages = op.page_table[tile.sequence] + first_key / kPageTokens;
  const int keys = min(tile.first_position + tile.rows - first_key, kKeyBlock);
  const int partial = keys % kPageTokens == 0 ? -1 : keys / kPageTokens;
  if (partial >= 0) {
    const auto* source = reinterpret_cast<const uint4*>(cached_head(op.cache, kDim, pages[partial], head, 0));
#pragma unroll 2
    for (int i = lane_index(); i < kPageTokens * kDim / 8; i += kWave) {
      const int key = partial * kPageTokens + i / (kDim / 8);
      slot.item.chunk(key, i % (kDim / 8) * 8) = key < keys ? source[i] : uint4{};
    }
    publish_shared_writes();
  }
  __syncwarp();
  if (lane_index() == 0) slot.filled.arrive_expecting(sizeof slot.item / kPages * (kPages - (partial >= 0)));

  const int page = lane_index() % kPages;
  const int box = lane_index() / kPages;
  if (box >= slot.item.kBoxes || page == partial) return;
  const int row =
      page * kPageTokens < keys ? (pages[page] * 2 * op.heads.kv + head) * kPageTokens : -kPageTokens;
  copy_box(slot.item.boxes[box][page * kPageTokens], cache, row, box * kBoxBytes, slot.filled);
}

template <class Slot>
__device__ void copy_from_batch(Slot slot, const TensorMap& qkv, int row, int column) {
  if (lane_index() != 0) return;
  slot.filled.arrive_expecting(sizeof slot.item);
  slot.item.start_copy(qkv, row, column, slot.filled);
}

template <int kDim>
__device__ __forceinline__ void produce(Layout<kDim>& shared, const Operands& op, const TensorMap& qkv,
                                        const TensorMap& cache) {
  unsigned pairs = 0;
  unsigned sent = 0;
  for_my_pairs(op.tiles, op.heads.query, [&](const Tile& tile, int head) {
    const int kv_head = head / op.heads.group();
    const KeyBlocks blocks(op, tile);
    copy_from_batch(shared.queries.reserve(pairs++), qkv, tile.first_row, op.query_column(head));

    // `kv` counts through the key heads and then the value heads.
    const auto send = [&](typename Layout<kDim>::Blocks& channel, int block, int kv) {
      const auto slot = channel.reserve(sent + block - blocks.first);
      if (op.cache) {
        copy_pages<kDim>(slot, op, cache, tile, block * kKeyBlock, kv);
      } else {
        copy_from_batch(slot, qkv, tile.first_row - tile.first_position + block * kKeyBlock,
                        op.key_column(kv));
      }
      __syncwarp();
    };
    for (int block = blocks.first; block <= blocks.end;
         ++block) {  // In the order of use: keys lead values by one.
      if (block < blocks.end) send(shared.keys, block, kv_head);
      if (block > blocks.first) send(shared.values, block - 1, op.heads.kv + kv_head);
    }
    sent += blocks.end - blocks.first;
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
  specialise<56>([&] { produce(shared, op, qkv, cache); }, [&](int group) { consume(shared, op, group); },
                 shared.queries, shared.keys, shared.values);
}

template <int kDim>
Kernel bind_forward(const Device& device, const Attention& op) {
  const Tensor cached_heads = op.cache ? op.cache.view(0, op.cache.count() / kDim, kDim) : op.qkv;
  return bind_kernel("wgmma_attention", device, forward<kDim>, persistent_grid<Layout<kDim>>(device), op,
                     BoxesOf{op.qkv, Tile::kRows}, BoxesOf{cached_heads, kPageTokens});
}

}  // namespace

Kernel prepare_wgmma_attention(const Device& device, const Attention& op) {
  return op.heads.dim == 64 ? bind_forward<64>(device, op) : bind_forward<128>(device, op);
}

}  // namespace tonic::gpu
