// Flash attention on wgmma for head dimensions 64 and 128, for training and prefill. Each block's scores are
// started together with the block before's product with the values, also where that belongs to the pair
// before, so that a warpgroup uses the tensor cores in one turn.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/page_copy.cuh"
#include "backend/gpu/cuda/wgmma_attention.cuh"

#ifndef FWDP
#define FWDP 56
#endif
namespace tonic::gpu {
namespace {

template <class T, int kDim>
struct Layout {
  using Blocks = Channel<BoxTile<kKeyBlock, kDim>, kDim == 64 ? 4 : 2>;

  Channel<BoxTile<Tile::kRows, kDim>, 2> queries;
  Blocks keys;
  Blocks values;
  Staging<T> staging;
  Schedule schedule;

  __device__ void init() {
    queries.init(kConsumerThreads);
    keys.init(kConsumerThreads);
    values.init(kConsumerThreads);
    schedule.init();
  }
};

template <class Slot>
__device__ void fill(Slot slot, const HeadSource& source, int token, int head) {
  if (lane_index() == 0) {
    slot.filled.arrive_expecting(sizeof slot.item);
    source.start_copy(&slot.item, token, head, slot.filled);
  }
  __syncwarp();
}

// By a producer warp: a pair's keys, or its values, which in a page come `first_in_page` heads later.
template <class T, int kDim>
__device__ __forceinline__ void stream(typename Layout<T, kDim>::Blocks& channel, unsigned& index,
                                       const AttentionOperands<T>& op, const Pair& pair, const HeadMap& batch,
                                       const TensorMap& cache, int first_in_page) {
  const int kv_head = pair.head / op.heads.group();
  const Span blocks = blocks_of(op.keys_seen(pair.tile, 0, pair.tile.rows));
  if constexpr (std::is_same_v<T, Bf16>) {
    if (op.cache) {
      for (int block = blocks.first; block < blocks.end; ++block)
        copy_pages<kDim>(channel.reserve(index++), op, cache, pair.tile, block, first_in_page + kv_head);
      return;
    }
  }
  const HeadSource source(batch, op.key_origin(pair.tile));
  for (int block = blocks.first; block < blocks.end; ++block)
    fill(channel.reserve(index++), source, block * kKeyBlock, kv_head);
}

// Where a warp's rows of a finished pair go.
struct Output {
  int first_row;
  int rows;
  int head;
  float sink;
};

template <class T, int kDim>
__device__ __forceinline__ void consume(Layout<T, kDim>& shared, const AttentionOperands<T>& op, int group) {
  const int my_first = 16 * wave_index();
  const Turns turns(group);
  unsigned round = 0;
  unsigned index = 0;  // Of the block whose scores come next.
  Pair pair = shared.schedule.follow(round);
  if (!pair) return;

  const BoxTile<Tile::kRows, kDim>* queries;
  Span blocks;
  OnlineSoftmax softmax(op.scale);
  Fragments<16, kKeyBlock, T> weights;
  WarpTile<16, kDim> mixed{};

  const auto begin_pair = [&] {
    blocks = blocks_of(op.keys_seen(pair.tile, 0, pair.tile.rows));
    queries = &shared.queries.receive(round);
  };
  const auto start_scores = [&](Scores& scores) {
    const auto& keys = shared.keys.receive(index);
    turns.take();
    begin_products(scores);
    start_dot_rows<T>(scores, *queries, group * kGroupRows, keys);
    commit_products();
  };
  const auto weigh = [&](Scores& scores, int block) {
    shared.keys.release(index);
    mask_keys(scores, op, pair.tile, block * kKeyBlock, [&](int row) { return my_first + row; });
    softmax.weigh(scores);
  };
  const auto start_mixing = [&](const OnlineSoftmax<>& so_far) {
    so_far.decay(mixed);
    const auto& values = shared.values.receive(index - 1);
    begin_products(mixed, weights);
    start_mix_rows(mixed, weights, values);
    commit_products();
  };
  const auto first_step = [&] {
    Scores scores;
    start_scores(scores);
    turns.pass();
    await_products<0>(scores);
    weigh(scores, blocks.first);
    weights = Fragments<16, kKeyBlock, T>(scores);
    ++index;
  };
  const auto step = [&](int block, const OnlineSoftmax<>& so_far) {
    Scores scores;
    start_scores(scores);
    start_mixing(so_far);
    turns.pass();
    await_products<1>(scores);
    weigh(scores, block);
#ifdef OVERLAP
    pin(scores);
    shared.values.receive(index - 1);
#endif
    await_products<0>(mixed, weights, scores);
    shared.values.release(index++ - 1);
    weights = Fragments<16, kKeyBlock, T>(scores);
  };

  const auto finish = [&](const OnlineSoftmax<>& so_far, const Output& output) {
    so_far.finish(
        mixed, [&](int) { return output.sink; },
        [&](int row, float log_sum) {
          if (op.log_sums && row < output.rows) op.log_sums[output.first_row + row][output.head] = log_sum;
        });
    store_rows(mixed, shared.staging[wave_index()], output.rows, kDim,
               [&](int row) { return op.out[output.first_row + row] + output.head * kDim; });
    mixed = {};
    __syncwarp();  // Or the compiler takes the loop to diverge, and builds descriptors lane by lane.
  };
  const auto end_pair = [&] {
    shared.queries.release(round++);
    const Output output{pair.tile.first_row + my_first, pair.tile.rows - my_first, pair.head,
                        op.sink(pair.head)};
    pair = shared.schedule.follow(round);
    return output;
  };

#ifdef NO_CARRY
  while (pair) {
    begin_pair();
    softmax = OnlineSoftmax(op.scale);
    first_step();
    for (int block = blocks.first + 1; block < blocks.end; ++block) step(block, softmax);
    start_mixing(softmax);
    const Output output = end_pair();
    await_products<0>(mixed, weights);
    shared.values.release(index - 1);
    finish(softmax, output);
  }
#else
  begin_pair();
  first_step();
  Output output;
  for (int block = blocks.first + 1;; ++block) {
    const OnlineSoftmax so_far = softmax;
    const bool crosses = block == blocks.end;
    if (crosses) {
      output = end_pair();
      if (!pair) break;
      begin_pair();
      block = blocks.first;
      softmax = OnlineSoftmax(op.scale);
    }
    step(block, so_far);
    if (crosses) finish(so_far, output);
  }
  start_mixing(softmax);
  await_products<0>(mixed, weights);
  finish(softmax, output);
#endif
}

template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    forward(const __grid_constant__ AttentionOperands<T> op, Agenda agenda, const __grid_constant__ HeadMap q,
            const __grid_constant__ HeadMap k, const __grid_constant__ HeadMap v,
            const __grid_constant__ TensorMap cache) {
  auto& shared = aligned_shared_memory<Layout<T, kDim>>();
  unsigned index = 0;
  const auto bring_queries_and_keys = [&](const Pair& pair, unsigned round) {
    fill(shared.queries.reserve(round), HeadSource(q, pair.tile.first_row), 0, pair.head);
    stream<T, kDim>(shared.keys, index, op, pair, k, cache, 0);
  };
  const auto bring_values = [&](const Pair& pair, unsigned) {
    stream<T, kDim>(shared.values, index, op, pair, v, cache, op.heads.kv);
  };
  specialise<FWDP>(
      shared, [&] { shared.schedule.lead(agenda, op.tiles, bring_queries_and_keys); },
      [&] { shared.schedule.follow_all(bring_values); }, [&](int group) { consume(shared, op, group); });
}

}  // namespace

void add_wgmma_attention(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const Agenda::Of agenda{add_counters<1>(steps, device), problem.heads, /*keys=*/false};
  const HeadBoxes queries{problem.q, Tile::kRows};
  const auto unless_paged = [&](const HeadTensor& heads) {
    return problem.cache ? queries : HeadBoxes{heads, kKeyBlock};
  };
  for_head_type(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    steps.add(bind_persistent<Layout<T, kDim>>(
        "wgmma_attention", device, forward<T, kDim>, problem, agenda, queries, unless_paged(problem.k),
        unless_paged(problem.v), page_boxes(problem.cache ? problem.cache : problem.out, kDim)));
  });
}

}  // namespace tonic::gpu
