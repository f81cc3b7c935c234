// Flash attention on wgmma, for training and prefill, in the order of online_softmax.cuh.
//
// A warpgroup sees one stream of key blocks, which runs on from pair to pair. Exponentials take as long as
// products do, and a warp stalls while it has several products waiting to start. So in its turn it weaves the
// two: as each run of weights is ready, it starts that run's product with the values, and half way it starts
// the next block's scores, whose registers scaling has freed. Out of turn, it finds their largest.
//
// With heads of 512, both warpgroups find the same scores, and each mixes half of the values' columns.

#include "backend/gpu/cuda/attention/page_copy.cuh"
#include "backend/gpu/cuda/attention/wgmma.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {
namespace {

template <class T, int kDim>
struct Layout {
  using Share = GroupShare<kDim>;
  using Queries = BoxTile<kGroupRows, kDim>;
  using Blocks = RingBuffer<BoxTile<kWgmmaKeyBlock<kDim>, kDim>, kDim == 64 ? 4 : 2>;

  KeptRows<Queries, Share, kIsNarrow<kDim> ? 2 : 1> queries;
  Blocks keys;
  Blocks values;
  Schedule schedule;
  Staging<T, kDim> staging;

  __device__ void init() {
    queries.init();
    keys.init(kConsumerThreads);
    values.init(kConsumerThreads);
  }
};

template <class Slot>
__device__ void fill(Slot slot, const HeadSource& source, int token, int head) {
  if (lane_index() == 0) {
    slot.filled.arrive_expecting(sizeof slot.item);
    source.start_copy(slot.item, token, head, slot.filled);
  }
  __syncwarp();
}

// By a producer warp: a pair's keys, or its values, which in a page come `first_in_page` heads later. Calls
// after_first() once the first block is on its way.
template <class T, int kDim, class AfterFirst>
__device__ __forceinline__ void stream(typename Layout<T, kDim>::Blocks& channel, unsigned& index,
                                       const AttentionOperands<T>& op, const Pair& pair, const HeadMap& batch,
                                       const TensorMap& cache, int first_in_page, AfterFirst after_first) {
  const int kv_head = pair.head / op.heads.group();
  const Span blocks = blocks_of<kWgmmaKeyBlock<kDim>>(op.keys_seen(pair.tile, 0, pair.tile.rows));
  const auto for_blocks = [&](auto copy) {
    for (int block = blocks.first; block < blocks.end; ++block) {
      copy(channel.reserve(index++), block);
      if (block == blocks.first) after_first();
    }
  };
  if constexpr (std::is_same_v<T, Bf16>) {
    if (op.cache) {
      return for_blocks([&](auto slot, int block) {
        copy_pages<kDim>(slot, op, cache, pair.tile, block, first_in_page + kv_head);
      });
    }
  }
  const HeadSource source(batch, op.key_origin(pair.tile));
  for_blocks([&](auto slot, int block) { fill(slot, source, block * kWgmmaKeyBlock<kDim>, kv_head); });
}

// Makes the two consumer warpgroups work in turn, so that they stay out of step.
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }

  __device__ void take() const { synchronize_warps<kConsumerThreads>(1 + group_); }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(kConsumerThreads) : "memory");
  }

  // Takes up the last pass, so that no barrier is left half arrived.
  __device__ ~Turns() {
    if (group_ == 0) take();
  }

 private:
  int group_;
};

// What is left to do for a warp's rows of a pair, once their last product has been started.
struct Ending {
  OnlineSoftmax<> softmax;
  int first_row;
  int rows;
  int head;
  float sink;

  template <class T, int kColumns, int kDim>
  __device__ __forceinline__ void store(WarpTile<16, kColumns>& mixed, const AttentionOperands<T>& op,
                                        int first_column, Staging<T, kDim>& staging) const {
    softmax.finish(
        mixed, [&](int) { return sink; },
        [&](int row, float log_sum) {
          if (op.log_sums && row < rows && first_column == 0) op.log_sums[first_row + row][head] = log_sum;
        });
    staging.store(mixed, rows, op.heads.dim - first_column,
                  [&](int row) { return op.out[first_row + row] + head * op.heads.dim + first_column; });
    mixed = {};
    __syncwarp();  // Or the compiler takes the caller's loop to diverge, and builds descriptors lane by lane.
  }
};

template <class T, int kDim>
__device__ __forceinline__ void consume(Layout<T, kDim>& shared, const AttentionOperands<T>& op, int group) {
  constexpr int kKeys = kWgmmaKeyBlock<kDim>;
  constexpr int kRuns = kKeys / kRunKeys;
  constexpr bool kDecaysInTurn = kIsNarrow<kDim>;  // Wider sums would keep the tensor cores waiting.
  const GroupShare<kDim> share{group};
  const int my_first = share.first_row_of_warp();
  unsigned round = 0;
  Pair pair = shared.schedule.follow(round);
  if (!pair) return;

  const auto receive_queries = [&] {
    auto* rows = &shared.queries.receive(round, share);
    return kIsNarrow<kDim> ? rows : kept(rows);  // Or the compiler would hold a descriptor for each step.
  };
  Span blocks = blocks_of<kKeys>(op.keys_seen(pair.tile, 0, pair.tile.rows));
  const auto* queries = receive_queries();
  const auto* keys = &shared.keys.receive(0);
  WarpTile<16, kKeys> scores;
  const auto start_scores = [&] {
    begin_wgmma(scores);
    start_dot_rows<T>(scores, *queries, *keys);
    commit_wgmma();
  };
  start_scores();
  await_wgmma<0>(scores);

  OnlineSoftmax softmax(op.scale);
  Fragments<16, kRunKeys, T> weights[kRuns] = {};
  WarpTile<16, GroupShare<kDim>::kColumns> mixed{};
  Ending ending{softmax};
  bool has_ended = false;
  const Turns turns(group);
  for (unsigned index = 0; pair; ++index) {
    shared.keys.release(index);
    const bool is_last = blocks.count() == 1;
    if (is_last) shared.queries.release(round++, share);
    mask_keys(scores, op, pair.tile, blocks.first++ * kKeys, [&](int row) { return my_first + row; });
    softmax.raise(scores);
    if (!is_last) keys = &shared.keys.receive(index + 1);

    await_wgmma<0>(mixed, weights);
    if (index > 0) shared.values.release(index - 1);
    if (has_ended) ending.store(mixed, op, share.first_column(), shared.staging);
    if (!kDecaysInTurn) softmax.decay(mixed), pin(mixed);
    if (is_last) {
      ending = {softmax, pair.tile.first_row + my_first, pair.tile.rows - my_first, pair.head,
                op.sink(pair.head)};
      pair = shared.schedule.follow(round);
      if (pair) {
        blocks = blocks_of<kKeys>(op.keys_seen(pair.tile, 0, pair.tile.rows));
        queries = receive_queries();
        keys = &shared.keys.receive(index + 1);
      }
    }

    const auto& values = shared.values.receive(index);
    turns.take();
    pin(scores);
    auto exponents = softmax.exponents_of(scores);
    if (kDecaysInTurn) softmax.decay(mixed);
    pin(mixed);
    softmax.exponentiate(exponents, [&](int run) {
      weights[run] = {exponents, run * kRunKeys};
      begin_wgmma(weights[run]);
      if (run == kRuns - 1) turns.pass();
      start_mix_rows(mixed, weights[run], values, share.first_column(), run * kRunKeys);
      // After the last pair too: products under a condition would be serialised.
      if (run == (kRuns - 1) / 2) start_scores();
    });
    commit_wgmma();
    has_ended = is_last;
    if (is_last) {
      ending.softmax = softmax;
      softmax = OnlineSoftmax(op.scale);
    }
    await_wgmma<1>(scores);
  }
  await_wgmma<0>(mixed, weights);
  ending.store(mixed, op, share.first_column(), shared.staging);
}

template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    forward(const __grid_constant__ AttentionOperands<T> op, TileScheduler scheduler,
            const __grid_constant__ HeadMap q, const __grid_constant__ HeadMap k,
            const __grid_constant__ HeadMap v, const __grid_constant__ TensorMap cache) {
  using Share = GroupShare<kDim>;
  auto& shared = aligned_shared_memory<Layout<T, kDim>>();
  unsigned index = 0;

  // Wide queries have no room until the last pair's are done with, so a block of keys goes ahead of them.
  const auto bring_queries_and_keys = [&](const Pair& pair, unsigned round) {
    const HeadSource queries(q, pair.tile.first_row);
    const auto bring_queries = [&] {
      for (int group = 0; group < Share::kRowSets; ++group)
        fill(shared.queries.reserve(round, Share{group}), queries, group * kGroupRows, pair.head);
    };
    if (kIsNarrow<kDim>) bring_queries();
    if (!kIsNarrow<kDim> && lane_index() < Share::kRowSets)
      queries.prefetch<kDim>(lane_index() * kGroupRows, pair.head);
    stream<T, kDim>(shared.keys, index, op, pair, k, cache, 0, [&] {
      if (!kIsNarrow<kDim>) bring_queries();
    });
  };
  const auto bring_values_or_help = [&](const Pair& pair, unsigned) {
    const bool values = brings_values();  // Otherwise it helps with the keys of an FP8 cache.
    stream<T, kDim>(values ? shared.values : shared.keys, index, op, pair, v, cache, values ? op.heads.kv : 0,
                    [] {});
  };
  specialise<56>(
      shared,
      [&] { shared.schedule.template lead<Share::kPairRows>(scheduler, op.tiles, bring_queries_and_keys); },
      [&] { shared.schedule.follow_all(bring_values_or_help); },
      [&](int group) { consume(shared, op, group); }, op.fp8_cache ? kWideningWarps : 2);
}

}  // namespace

void add_wgmma_attention(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const TileScheduler::Of scheduler{add_counters<1>(steps, device), problem.heads, /*keys=*/false};
  for_wgmma_head(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    const auto queries = head_boxes<kDim>(problem.q, kGroupRows);
    const auto unless_paged = [&](const HeadTensor& heads) {
      return problem.cache ? queries : head_boxes<kDim>(heads, kWgmmaKeyBlock<kDim>);
    };
    steps.add(bind_persistent<Layout<T, kDim>>(
        "wgmma_attention", device, forward<T, kDim>, problem, scheduler, queries, unless_paged(problem.k),
        unless_paged(problem.v), page_boxes(problem.cache ? problem.cache : problem.out, problem.heads.dim)));
  });
}

}  // namespace tonic::gpu
