// The gradient of flash attention on wgmma, as the two kernels that AttentionGradOperands describes. In each,
// a warpgroup keeps 64 rows of one head in shared memory, which the second producer warp brings, and the
// first streams the other side past them. Each sum takes the streamed blocks in order, and a key's sum takes
// each block for all of its query heads before the next. The queries' kernel also finds the statistics that
// the keys' kernel needs.
//
// Wide heads have more results than one warpgroup can hold:
//
//   d_q at 512             Both warpgroups find the same scores, and each sums half of the columns.
//   d_k and d_v at 256     One finds the weights and sums d_v. It hands the weights to the other, which finds
//                          their gradient and sums d_k, so nothing is computed twice.
//   d_k and d_v at 512     The same, once for each half of the columns.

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

// Their tokens from a row on. Finding a row takes divisions, which a producer has no time to do for each
// block.
struct OperandPairSource {
  HeadSource scored;
  HeadSource mixed;

  __device__ OperandPairSource(const OperandPairMaps& maps, int row)
      : scored(maps.scored, row), mixed(maps.mixed, row) {}
};

template <int kCount, int kDim>
struct OperandPair {
  BoxTile<kCount, kDim> scored;
  BoxTile<kCount, kDim> mixed;

  // By a producer warp. The barrier stays open until meanwhile() has returned.
  template <class Meanwhile>
  __device__ __forceinline__ void fill(Barrier& filled, const OperandPairSource& source, int token, int head,
                                       Meanwhile meanwhile) {
    if (lane_index() == 0) {
      source.scored.start_copy(scored, token, head, filled);
      source.mixed.start_copy(mixed, token, head, filled);
    }
    meanwhile();
    __syncwarp();
    if (lane_index() == 0) filled.arrive_expecting(sizeof scored + sizeof mixed);
  }

  __device__ __forceinline__ void fill(Barrier& filled, const OperandPairSource& source, int token,
                                       int head) {
    fill(filled, source, token, head, [] {});
  }
};

template <int kCount, int kDim>
struct QueryBlock : OperandPair<kCount, kDim> {
  QueryStatistics<kCount> statistics;
};

template <class T, int kDim, class Share, class Streamed, int kStages>
struct Layout {
  KeptRows<OperandPair<kGroupRows, kDim>, Share, kDim == 64 ? 2 : 1> kept;
  [[no_unique_address]] RingBuffer<Streamed, kStages> streamed;  // The schedule fits in its padding.
  Schedule schedule;
  Staging<T, kDim> staging;

  __device__ void init() {
    kept.init();
    streamed.init(kConsumerThreads);
  }

  __device__ __forceinline__ void bring_kept(const OperandPairMaps& maps, const Tile& tile, int head,
                                             unsigned round) {
    const OperandPairSource source(maps, tile.first_row);
    if (lane_index() < Share::kRowSets) {
      source.scored.prefetch<kDim>(lane_index() * kGroupRows, head);
      source.mixed.prefetch<kDim>(lane_index() * kGroupRows, head);
    }
    for (int group = 0; group < Share::kRowSets; ++group) {
      const auto slot = kept.reserve(round, Share{group});
      slot.item.fill(slot.filled, source, group * kGroupRows, head);
    }
  }
};

// The streamed blocks are as large as the registers allow, or with wide heads as shared memory does.
template <class T, int kDim>
struct QuerySide {
  static constexpr int kStreamed = kIsNarrow<kDim> ? 128 : kDim == 256 ? 48 : 16;
  static constexpr int kStages = kDim == 64 ? 4 : kDim == 512 ? 3 : 2;

  using Share = GroupShare<kDim>;
  using Shared = Layout<T, kDim, Share, OperandPair<kStreamed, kDim>, kStages>;
};

// Takes a warp's weights to its counterpart in the other warpgroup, lane to lane. Both count their blocks.
template <int kQueries>
class Handover {
  using Weights = WarpTile<16, kQueries>;
  using Quads = std::array<float4, sizeof(Weights) / sizeof(float4)>;

 public:
  __device__ void init() {
    given_.init(kWave);
    taken_.init(kWave);
  }

  __device__ __forceinline__ void give(unsigned index, const Weights& weights) {
    const auto mine = std::bit_cast<Quads>(weights);
    taken_.wait(index - 1);
#pragma unroll
    for (int i = 0; i < mine.size(); ++i) quads_[i][lane_index()] = mine[i];
    given_.arrive();
  }

  __device__ __forceinline__ Weights take(unsigned index) {
    Quads mine;
    given_.wait(index);
#pragma unroll
    for (int i = 0; i < mine.size(); ++i) mine[i] = quads_[i][lane_index()];
    taken_.arrive();
    return std::bit_cast<Weights>(mine);
  }

 private:
  float4 quads_[std::tuple_size_v<Quads>][kWave];
  Barrier given_;
  Barrier taken_;
};

template <class T, int kDim>
struct KeySide {
  static constexpr int kStreamed = kDim == 64 ? 128 : kDim == 512 ? 16 : 64;
  static constexpr int kStages = kIsNarrow<kDim> ? 4 : 2;
  static constexpr int kColumnParts = std::max(kDim / kMostColumns, 1);

  using Share = GroupShare<2 * kDim>;
  using Operands = Layout<T, kDim, Share, QueryBlock<kStreamed, kDim>, kStages>;

  struct WithHandover : Operands {
    Handover<kStreamed> handovers[kWarpgroup / kWave];

    __device__ void init() {
      Operands::init();
      for (auto& handover : handovers) handover.init();
    }
  };

  using Shared = std::conditional_t<Share::kSameRows, WithHandover, Operands>;
};

// Starts a block's scores behind the products that the block before left running, and the weights' gradient
// once retire() has taken their registers back. Returns when the scores are ready.
template <class T, class Result, class Kept, class Streamed, class Retire>
__device__ __forceinline__ void start_block(Result& scores, Result& d_weights, const Kept& kept,
                                            const Streamed& other, Retire retire) {
  begin_wgmma(scores);
  start_dot_rows<T>(scores, kept.scored, other.scored);
  commit_wgmma();
  retire();
  begin_wgmma(d_weights);
  start_dot_rows<T>(d_weights, kept.mixed, other.mixed);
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

// Stores a warp's rows of one head's gradient, which start at a place in their tile.
template <class T, int kColumns>
__device__ __forceinline__ void store_gradient(auto& staging, const WarpTile<16, kColumns>& gradient,
                                               const Matrix<T>& target, const Tile& tile, int place, int head,
                                               int dim, int first_column = 0) {
  staging.store(gradient, tile.rows - place, dim - first_column,
                [&](int row) { return target[tile.first_row + place + row] + head * dim + first_column; });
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
    for (int run = 0; run < kRuns; ++run) {
      const T* source = op.out[row] + pair.head * op.heads.dim + column(run);
      out[run] = column(run) < op.heads.dim ? *reinterpret_cast<const Stored<T, 8>*>(source) : Stored<T, 8>{};
    }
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
  using Side = QuerySide<T, kDim>;
  using Share = typename Side::Share;
  constexpr int kKeys = Side::kStreamed;
  auto& shared = aligned_shared_memory<typename Side::Shared>();
  const int dim = op.heads.dim;
  unsigned index = 0;

  const auto stream = [&](const Pair& pair, unsigned) {
    const Span blocks = blocks_of<kKeys>(op.keys_seen(pair.tile, 0, pair.tile.rows));
    const OperandPairSource source(keys, op.key_origin(pair.tile));
    const int kv_head = pair.head / op.heads.group();
    for (int block = blocks.first; block < blocks.end; ++block) {
      const auto slot = shared.streamed.reserve(index++);
      slot.item.fill(slot.filled, source, block * kKeys, kv_head);
    }
  };

  const auto keep = [&](const Pair& pair, unsigned round) {
#pragma unroll 1
    for (int place = lane_index(); place < pair.tile.rows; place += kWave) {
      const int row = pair.tile.first_row + place;
      prefetch_line(op.log_sums[row] + pair.head);
      for (int column = 0; column < dim; column += kBoxBytes / sizeof(T))
        prefetch_line(op.out[row] + pair.head * dim + column);
    }
    shared.bring_kept(queries, pair.tile, pair.head, round);
  };

  const auto consume = [&](int group) {
    const Share share{group};
    const int my_first = share.first_row_of_warp();
    shared.schedule.follow_all([&](const Pair& pair, unsigned round) {
      ForwardResults<T, kDim> results[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) results[i].load(op, pair, my_first + Scores::row(i));
      const auto& kept = shared.kept.receive(round, share);
      const auto statistic_of = [&](int i) {
        const int place = my_first + Scores::row(i);
        const QueryStatistic statistic = results[i].statistic(kept.mixed, place % kGroupRows);
        if (place < pair.tile.rows && Scores::col(0) == 0 && share.first_column() == 0)
          op.statistics[pair.head][pair.tile.first_row + place] = statistic;
        return statistic;
      };
      const QueryStatistic mine[] = {statistic_of(0), statistic_of(1)};

      const Span blocks = blocks_of<kKeys>(op.keys_seen(pair.tile, 0, pair.tile.rows));
      WarpTile<16, Share::kColumns> d_queries{};
      Fragments<16, kKeys, T> d_scores{};
      for (int block = blocks.first; block < blocks.end; ++block, ++index) {
        const auto& other = shared.streamed.receive(index);
        WarpTile<16, kKeys> scores;
        WarpTile<16, kKeys> d_weights;
        start_block<T>(scores, d_weights, kept, other, [&] {
          await_wgmma<1>(d_queries, d_scores);
          if (block > blocks.first) shared.streamed.release(index - 1);
        });
        mask_keys(scores, op, pair.tile, block * kKeys, [&](int row) { return my_first + row; });
        scores.for_each([&](float& score, int i, int) { score = weight_of(score, op.scale, mine[i].shift); });
        await_after(scores, shared.streamed, index, d_weights);
        if (block + 1 == blocks.end) shared.kept.release(round, share);

        scores.for_each(
            [&](float& weight, int i, int j) { weight *= d_weights.values[i][j] - mine[i].delta; });
        d_scores = Fragments<16, kKeys, T>(scores);
        begin_wgmma(d_queries, d_scores);
        start_mix_rows(d_queries, d_scores, other.scored, share.first_column());
        commit_wgmma();
      }
      await_wgmma<0>(d_queries, d_scores);
      shared.streamed.release(index - 1);
      d_queries.for_each([&](float& value, int, int) { value *= op.scale; });
      store_gradient(shared.staging, d_queries, op.d_q, pair.tile, my_first, pair.head, dim,
                     share.first_column());
    });
  };
  specialise<40>(
      shared, [&] { shared.schedule.template lead<Share::kPairRows>(scheduler, op.tiles, stream); },
      [&] { shared.schedule.follow_all(keep); }, consume);
}

// By a warpgroup: both gradients of its own keys. `index` counts the streamed blocks.
template <int kDim, class T>
__device__ __forceinline__ void sum_both(typename KeySide<T, kDim>::Shared& shared,
                                         const AttentionGradOperands<T>& op, const Pair& pair, unsigned round,
                                         unsigned& index, int group) {
  constexpr int kQueries = KeySide<T, kDim>::kStreamed;
  const typename KeySide<T, kDim>::Share share{group};
  const int my_first = share.first_row_of_warp();
  const Span seeing = op.queries_seeing(pair.tile, 0, pair.tile.rows);
  const auto& kept = shared.kept.receive(round, share);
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
    if (++head == op.group) head = 0, first += kQueries;
  }
  shared.kept.release(round, share);
  await_wgmma<0>(d_values, weights, d_keys, d_scores);
  if (index != first_index) shared.streamed.release(index - 1);
  scale_key_rows(d_keys, op.scale, op, pair.tile, my_first);
  store_gradient(shared.staging, d_keys, op.d_k, pair.tile, my_first, pair.head, op.heads.dim);
  scale_key_rows(d_values, 1, op, pair.tile, my_first);
  store_gradient(shared.staging, d_values, op.d_v, pair.tile, my_first, pair.head, op.heads.dim);
}

// By a warpgroup: one gradient of the keys that both share. Each waits for its own products, and the other's
// keep the tensor cores busy meanwhile.
template <int kDim, class T>
__device__ __forceinline__ void sum_one(typename KeySide<T, kDim>::Shared& shared,
                                        const AttentionGradOperands<T>& op, const Pair& pair, unsigned round,
                                        unsigned& index, int group) {
  using Side = KeySide<T, kDim>;
  constexpr int kQueries = Side::kStreamed;
  const typename Side::Share share{group};
  const bool of_values = group == 0;
  const int my_first = share.first_row_of_warp();
  const int first_column = pair.head % Side::kColumnParts * kMostColumns;
  auto& handover = shared.handovers[my_first / 16];
  const Span seeing = op.queries_seeing(pair.tile, 0, pair.tile.rows);
  const auto& keys = shared.kept.receive(round, share);
  WarpTile<16, kMostColumns> gradient{};
  for (int first = seeing.first, head = 0; first < seeing.end; ++index) {
    const auto& other = shared.streamed.receive(index);
    WarpTile<16, kQueries> products;
    begin_wgmma(products);
    start_dot_rows<T>(products, *kept(of_values ? &keys.scored : &keys.mixed),
                      of_values ? other.scored : other.mixed);
    commit_wgmma();
    await_wgmma<0>(products);
    if (of_values) {
      mask_queries(products, op, pair.tile, my_first, first);
      weigh_queries(products, op.scale, other.statistics);
      handover.give(index, products);
    } else {
      products.for_each(
          [&](float& d_weight, int, int j) { d_weight -= other.statistics.deltas[products.col(j)]; });
      const auto weights = handover.take(index);
      products.for_each([&](float& d_score, int i, int j) { d_score *= weights.values[i][j]; });
    }
    __syncwarp();
    Fragments<16, kQueries, T> factors(products);
    begin_wgmma(gradient, factors);
    start_mix_rows(gradient, factors, of_values ? other.mixed : other.scored, first_column);
    commit_wgmma();
    await_wgmma<0>(gradient, factors);
    shared.streamed.release(index);
    if (++head == op.group) head = 0, first += kQueries;
  }
  shared.kept.release(round, share);
  scale_key_rows(gradient, of_values ? 1 : op.scale, op, pair.tile, my_first);
  store_gradient(shared.staging, gradient, of_values ? op.d_v : op.d_k, pair.tile, my_first,
                 pair.head / Side::kColumnParts, op.heads.dim, first_column);
}

template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    key_value_grad(const __grid_constant__ AttentionGradOperands<T> op, TileScheduler scheduler,
                   const __grid_constant__ OperandPairMaps keys,
                   const __grid_constant__ OperandPairMaps queries) {
  using Side = KeySide<T, kDim>;
  using Share = typename Side::Share;
  constexpr int kQueries = Side::kStreamed;
  auto& shared = aligned_shared_memory<typename Side::Shared>();
  unsigned index = 0;

  const auto stream = [&](const Pair& pair, unsigned) {
    const Span seeing = op.queries_seeing(pair.tile, 0, pair.tile.rows);
    const int first_row = op.query_origin(pair.tile) + seeing.first;
    const int first_head = pair.head / Side::kColumnParts * op.group;
    const OperandPairSource source(queries, first_row);
    for (int done = 0; done < seeing.count(); done += kQueries) {
#pragma unroll 1
      for (int head = first_head; head < first_head + op.group; ++head) {
        const auto slot = shared.streamed.reserve(index++);
        slot.item.fill(slot.filled, source, done, head, [&] {
#pragma unroll 2
          for (int first = 0; first < kQueries; first += kWave) {
            if (const int query = first + lane_index(); query < kQueries)
              slot.item.statistics.start_copy(query, op.statistics[head] + first_row + done,
                                              seeing.count() - done);
          }
          slot.filled.hold_for_small_copies();
        });
      }
    }
  };

  const auto keep = [&](const Pair& pair, unsigned round) {
    shared.bring_kept(keys, pair.tile, pair.head / Side::kColumnParts, round);
  };

  const auto consume = [&](int group) {
    shared.schedule.follow_all([&](const Pair& pair, unsigned round) {
      if constexpr (Share::kSameRows) sum_one<kDim>(shared, op, pair, round, index, group);
      if constexpr (!Share::kSameRows) sum_both<kDim>(shared, op, pair, round, index, group);
    });
  };
  specialise<40>(
      shared, [&] { shared.schedule.template lead<Share::kPairRows>(scheduler, op.key_tiles, stream); },
      [&] { shared.schedule.follow_all(keep); }, consume);
}

}  // namespace

void add_wgmma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const Tensor counters = add_counters<2>(steps, device);
  for_wgmma_head(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    using Queries = QuerySide<T, kDim>;
    using Keys = KeySide<T, kDim>;
    const auto queries = [&](int tokens) {
      return std::array{head_boxes<kDim>(problem.q, tokens), head_boxes<kDim>(problem.d_out, tokens)};
    };
    const auto keys = [&](int tokens) {
      return std::array{head_boxes<kDim>(problem.k, tokens), head_boxes<kDim>(problem.v, tokens)};
    };
    const TileScheduler::Of of_queries{counters.slice(0, 1), problem.heads, /*keys=*/false};
    const TileScheduler::Of of_keys{counters.slice(1, 1), problem.heads, /*keys=*/true, Keys::kColumnParts};
    steps.add(bind_persistent<typename Queries::Shared>("query_grad", device, query_grad<T, kDim>, problem,
                                                        of_queries, queries(kGroupRows),
                                                        keys(Queries::kStreamed)));
    steps.add(bind_persistent<typename Keys::Shared>("wgmma_attention_grad", device, key_value_grad<T, kDim>,
                                                     problem, of_keys, keys(kGroupRows),
                                                     queries(Keys::kStreamed)));
  });
}

}  // namespace tonic::gpu
