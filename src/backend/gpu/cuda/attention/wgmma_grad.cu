// The gradient of flash attention on wgmma, as the two kernels that AttentionGradOperands describes. In each,
// a warpgroup keeps 64 rows of one head in shared memory, which the second producer warp brings, and the
// first streams the other side past them. The queries' kernel also finds the statistics that the keys' kernel
// needs.

#include "backend/gpu/cuda/attention/grad.cuh"
#include "backend/gpu/cuda/attention/wgmma.cuh"
#include "backend/gpu/cuda/kernels.h"

namespace tonic::gpu {
namespace {

// Queries and their d_out, or keys and their values.
struct OperandPairMaps {
  HeadMap scored;
  HeadMap mixed;

  explicit OperandPairMaps(const std::array<HeadBoxes, 2>& boxes) : scored(boxes[0]), mixed(boxes[1]) {}
};

template <int kCount, int kDim>
struct OperandPair {
  BoxTile<kCount, kDim> scored;
  BoxTile<kCount, kDim> mixed;

  // By a producer warp.
  __device__ __forceinline__ void start_copy(Barrier& filled, const OperandPairMaps& maps, int row,
                                             int head) {
    if (lane_index() == 0) {
      filled.arrive_expecting(sizeof scored + sizeof mixed);
      HeadSource(maps.scored, row).start_copy(&scored, 0, head, filled);
      HeadSource(maps.mixed, row).start_copy(&mixed, 0, head, filled);
    }
    __syncwarp();
  }
};

template <int kCount, int kDim>
struct QueryBlock : OperandPair<kCount, kDim> {
  QueryStatistics<kCount> statistics;
};

template <class T, int kDim, class Streamed, int kStages>
struct Layout {
  // Each warpgroup has its own, so that one's next rows arrive while the other is at work.
  RingBuffer<OperandPair<kGroupRows, kDim>, kDim == 64 ? 2 : 1> kept[kConsumerGroups];
  RingBuffer<Streamed, kStages> streamed;
  Staging<T> staging;
  Schedule schedule;

  __device__ void init() {
    for (auto& channel : kept) channel.init(kWarpgroup);
    streamed.init(kConsumerThreads);
  }

  __device__ __forceinline__ void bring_kept(const OperandPairMaps& maps, const Pair& pair, unsigned round) {
    if (lane_index() < 2 * kConsumerGroups) {
      HeadSource(lane_index() % 2 == 0 ? maps.scored : maps.mixed, pair.tile.first_row)
          .prefetch(lane_index() / 2 * kGroupRows, pair.head);
    }
    for (int group = 0; group < kConsumerGroups; ++group) {
      const auto slot = kept[group].reserve(round);
      slot.item.start_copy(slot.filled, maps, pair.tile.first_row + group * kGroupRows, pair.head);
    }
  }
};

// As many queries at a time as the registers allow.
template <int kDim>
constexpr int kQueryBlock = kDim == 64 ? 128 : 64;

template <class T, int kDim>
using QueryLayout = Layout<T, kDim, OperandPair<kKeyBlock, kDim>, kDim == 64 ? 4 : 2>;
template <class T, int kDim>
using KeyLayout = Layout<T, kDim, QueryBlock<kQueryBlock<kDim>, kDim>, 4>;

// Starts a block's scores behind the products that the block before left running, and the weights' gradient
// once retire() has taken their registers back. Returns when the scores are ready.
template <class T, class Result, class Kept, class Streamed, class Retire>
__device__ __forceinline__ void start_block(Result& scores, Result& d_weights, const Kept& kept,
                                            const Streamed& other, Retire retire) {
  begin_wgmma(scores);
  start_dot_rows<T>(scores, kept.scored, 0, other.scored);
  commit_wgmma();
  retire();
  begin_wgmma(d_weights);
  start_dot_rows<T>(d_weights, kept.mixed, 0, other.mixed);
  commit_wgmma();
  await_wgmma<1>(scores);
}

// Waits for the weights' gradient, but not before the weights are done. The assembler would move the wait
// ahead of their exponentials, were it not for a branch between: that of receiving the same item again.
template <class Result, class Streamed>
__device__ __forceinline__ void await_after(Result& weights, Streamed& channel, unsigned index,
                                            Result& d_weights) {
  pin(weights);
  channel.receive(index);
  await_wgmma<0>(d_weights);
}

template <class T, int kDim>
__device__ __forceinline__ void store_gradient(const WarpTile<16, kDim>& gradient, Staging<T>& staging,
                                               const Matrix<T>& target, const Pair& pair) {
  const int my_first = 16 * wave_index();
  store_rows(gradient, staging[wave_index()], pair.tile.rows - my_first, kDim,
             [&](int row) { return target[pair.tile.first_row + my_first + row] + pair.head * kDim; });
}

// A thread's quarter of the forward pass's results for one query.
template <class T, int kDim>
struct ForwardResults {
  static constexpr int kRuns = kDim / 8 / Scores::kLanesInRow;

  Stored<T, 8> out[kRuns];
  float log_sum;

  __device__ static int column(int run) { return 8 * (Scores::kLanesInRow * run + lane_index() % 4); }

  __device__ __forceinline__ void load(const AttentionGradOperands<T>& op, const Pair& pair, int place) {
    const int row = pair.tile.first_row + min(place, pair.tile.rows - 1);
    log_sum = op.log_sums[row][pair.head];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      out[run] = *reinterpret_cast<const Stored<T, 8>*>(op.out[row] + pair.head * kDim + column(run));
  }

  __device__ __forceinline__ QueryStatistic statistic(const BoxTile<kGroupRows, kDim>& d_out, int row) const {
    float delta = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto gradient = std::bit_cast<Stored<T, 8>>(d_out.chunk(row, column(run)));
      delta = add_dot(delta, gradient.widened(), out[run].widened());
    }
    return {log_sum, wave_reduce<Scores::kLanesInRow>(delta, Sum{})};
  }
};

template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    query_grad(const __grid_constant__ AttentionGradOperands<T> op, TileScheduler scheduler,
               const __grid_constant__ OperandPairMaps queries,
               const __grid_constant__ OperandPairMaps keys) {
  auto& shared = aligned_shared_memory<QueryLayout<T, kDim>>();
  unsigned index = 0;

  const auto stream = [&](const Pair& pair, unsigned) {
    const Span blocks = blocks_of(op.keys_seen(pair.tile, 0, pair.tile.rows));
    const int origin = op.key_origin(pair.tile);
    const int kv_head = pair.head / op.heads.group();
    for (int block = blocks.first; block < blocks.end; ++block) {
      const auto slot = shared.streamed.reserve(index++);
      slot.item.start_copy(slot.filled, keys, origin + block * kKeyBlock, kv_head);
    }
  };

  const auto keep = [&](const Pair& pair, unsigned round) {
#pragma unroll 1
    for (int place = lane_index(); place < pair.tile.rows; place += kWave) {
      const int row = pair.tile.first_row + place;
      prefetch_line(op.log_sums[row] + pair.head);
      for (int column = 0; column < kDim; column += kBoxBytes / sizeof(T))
        prefetch_line(op.out[row] + pair.head * kDim + column);
    }
    shared.bring_kept(queries, pair, round);
  };

  const auto consume = [&](int group) {
    const int my_first = 16 * wave_index();
    shared.schedule.follow_all([&](const Pair& pair, unsigned round) {
      ForwardResults<T, kDim> results[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) results[i].load(op, pair, my_first + Scores::row(i));
      const auto& kept = shared.kept[group].receive(round);
      const auto statistic_of = [&](int i) {
        const int place = my_first + Scores::row(i);
        const QueryStatistic statistic = results[i].statistic(kept.mixed, place % kGroupRows);
        if (place < pair.tile.rows && Scores::col(0) == 0)
          op.statistics[pair.head][pair.tile.first_row + place] = statistic;
        return statistic;
      };
      const QueryStatistic mine[] = {statistic_of(0), statistic_of(1)};

      const Span blocks = blocks_of(op.keys_seen(pair.tile, 0, pair.tile.rows));
      WarpTile<16, kDim> d_queries{};
      Fragments<16, kKeyBlock, T> d_scores{};
      for (int block = blocks.first; block < blocks.end; ++block, ++index) {
        const auto& other = shared.streamed.receive(index);
        Scores scores;
        Scores d_weights;
        start_block<T>(scores, d_weights, kept, other, [&] {
          await_wgmma<1>(d_queries, d_scores);
          if (block > blocks.first) shared.streamed.release(index - 1);
        });
        mask_keys(scores, op, pair.tile, block * kKeyBlock, [&](int row) { return my_first + row; });
        scores.for_each([&](float& score, int i, int) { score = weight_of(score, op.scale, mine[i].shift); });
        await_after(scores, shared.streamed, index, d_weights);
        if (block + 1 == blocks.end) shared.kept[group].release(round);

        scores.for_each(
            [&](float& weight, int i, int j) { weight *= d_weights.values[i][j] - mine[i].delta; });
        d_scores = Fragments<16, kKeyBlock, T>(scores);
        begin_wgmma(d_queries, d_scores);
        start_mix_rows(d_queries, d_scores, other.scored);
        commit_wgmma();
      }
      await_wgmma<0>(d_queries, d_scores);
      shared.streamed.release(index - 1);
      d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
      store_gradient(d_queries, shared.staging, op.d_q, pair);
    });
  };
  specialise<40>(
      shared, [&] { shared.schedule.lead(scheduler, op.tiles, stream); },
      [&] { shared.schedule.follow_all(keep); }, consume);
}

template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    key_value_grad(const __grid_constant__ AttentionGradOperands<T> op, TileScheduler scheduler,
                   const __grid_constant__ OperandPairMaps keys,
                   const __grid_constant__ OperandPairMaps queries) {
  constexpr int kQueries = kQueryBlock<kDim>;
  auto& shared = aligned_shared_memory<KeyLayout<T, kDim>>();
  const int heads_in_group = op.heads.group();
  unsigned index = 0;

  const auto stream = [&](const Pair& pair, unsigned) {
    const Span seeing = op.queries_seeing(pair.tile, 0, pair.tile.rows);
    const int end_row = op.query_origin(pair.tile) + seeing.end;
    for (int row = end_row - seeing.count(); row < end_row; row += kQueries) {
#pragma unroll 1
      for (int head = pair.head * heads_in_group; head < (pair.head + 1) * heads_in_group; ++head) {
        const auto slot = shared.streamed.reserve(index++);
#pragma unroll 1
        for (int query = lane_index(); query < kQueries; query += kWave)
          slot.item.statistics.start_copy(query, op.statistics[head] + row, end_row - row);
        slot.filled.hold_for_small_copies();
        __syncwarp();
        slot.item.start_copy(slot.filled, queries, row, head);
      }
    }
  };

  const auto keep = [&](const Pair& pair, unsigned round) { shared.bring_kept(keys, pair, round); };

  const auto consume = [&](int group) {
    const int my_first = 16 * wave_index();
    shared.schedule.follow_all([&](const Pair& pair, unsigned round) {
      const Span seeing = op.queries_seeing(pair.tile, 0, pair.tile.rows);
      const auto& kept = shared.kept[group].receive(round);
      WarpTile<16, kDim> d_keys{};
      WarpTile<16, kDim> d_values{};
      Fragments<16, kQueries, T> weights{};
      Fragments<16, kQueries, T> d_scores{};
      const unsigned first_index = index;
      for (int first = seeing.first, head = 0; first < seeing.end; ++index) {
        const auto& other = shared.streamed.receive(index);
        WarpTile<16, kQueries> scores;
        WarpTile<16, kQueries> d_weights;
        start_block<T>(scores, d_weights, kept, other, [&] {
          await_wgmma<1>(d_values, weights, d_keys, d_scores);
          if (index != first_index) shared.streamed.release(index - 1);
        });
        mask_queries(scores, op, pair.tile, my_first, first);
        weigh_queries(scores, op.scale, other.statistics);
        await_after(scores, shared.streamed, index, d_weights);

        d_weights.for_each([&](float& d_weight, int i, int j) {
          d_weight = scores.values[i][j] * (d_weight - other.statistics.deltas[scores.col(j)]);
        });
        weights = Fragments<16, kQueries, T>(scores);
        d_scores = Fragments<16, kQueries, T>(d_weights);
        begin_wgmma(d_values, weights, d_keys, d_scores);
        start_mix_rows(d_values, weights, other.mixed);
        start_mix_rows(d_keys, d_scores, other.scored);
        commit_wgmma();
        if (++head == heads_in_group) head = 0, first += kQueries;
      }
      shared.kept[group].release(round);
      await_wgmma<0>(d_values, weights, d_keys, d_scores);
      if (index != first_index) shared.streamed.release(index - 1);
      scale_key_rows(d_keys, op.scale, op, pair.tile, my_first);
      store_gradient(d_keys, shared.staging, op.d_k, pair);
      scale_key_rows(d_values, 1, op, pair.tile, my_first);
      store_gradient(d_values, shared.staging, op.d_v, pair);
    });
  };
  specialise<40>(
      shared, [&] { shared.schedule.lead(scheduler, op.key_tiles, stream); },
      [&] { shared.schedule.follow_all(keep); }, consume);
}

}  // namespace

void add_wgmma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const Tensor counters = add_counters<2>(steps, device);
  const auto scheduler = [&](bool keys) {
    return TileScheduler::Of{counters.slice(keys, 1), problem.heads, keys};
  };
  const auto queries = [&](int tokens) {
    return std::array{HeadBoxes{problem.q, tokens}, HeadBoxes{problem.d_out, tokens}};
  };
  const auto keys = [&](int tokens) {
    return std::array{HeadBoxes{problem.k, tokens}, HeadBoxes{problem.v, tokens}};
  };
  for_head_type(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    steps.add(bind_persistent<QueryLayout<T, kDim>>("query_grad", device, query_grad<T, kDim>, problem,
                                                    scheduler(false), queries(kGroupRows), keys(kKeyBlock)));
    steps.add(bind_persistent<KeyLayout<T, kDim>>("wgmma_attention_grad", device, key_value_grad<T, kDim>,
                                                  problem, scheduler(true), keys(kGroupRows),
                                                  queries(kQueryBlock<kDim>)));
  });
}

}  // namespace tonic::gpu
