// Flash attention on mma.sync, in the order of online_softmax.cuh. A block keeps 128 queries of one KV head,
// 32 for each warp. With heads of 256 it keeps 64 queries, and with heads of 512 it keeps 32. A block of
// values arrives while the keys are scored, and the next keys while the values are mixed.

#include "backend/gpu/cuda/attention/mma.cuh"
#include "backend/gpu/cuda/kernels.h"
#include "backend/gpu/cuda/ptx/widen.cuh"
#include "backend/gpu/kernels/packed_queries.cuh"

namespace tonic::gpu {
namespace {

using namespace mma_attention;

using OfKeys = std::true_type;
using OfValues = std::false_type;
static_assert(kMostMmaKeys / kWarps == kPageTokens, "each warp copies from one page");

template <class T, int kDim>
struct Layout {
  SharedTile<T, WarpShare<kDim>::kBlockRows, kDim> queries;
  SharedTile<T, kMmaKeyBlock<kDim>, kDim> keys;
  SharedTile<T, kMmaKeyBlock<kDim>, kDim> values;
};

// Calls visit(row, column) for each of a lane's runs of sixteen columns, in its warp's share of a tile.
template <int kRows, int kDim, class Visit>
__device__ __forceinline__ void for_my_runs(SharedTile<Bf16, kRows, kDim>& tile, Visit visit) {
  const unsigned lane = opaque(lane_index());
#pragma unroll 1
  for (int row = lane / (kDim / 16); row < kRows / kWarps; row += kWave / (kDim / 16))
    visit(tile.template my_first_row<kWarps>() + row, lane % (kDim / 16) * 16);
}

// Stores sixteen columns, given as pairs. Those that meet FP8 keys go in the order of decoding::load_query().
template <bool kPermutes, class Rows>
__device__ __forceinline__ void put_run(Rows& tile, int row, int column, uint4 low, uint4 high) {
  tile.at(row, column) = kPermutes ? uint4{low.x, low.z, high.x, high.z} : low;
  tile.at(row, column + 8) = kPermutes ? uint4{low.y, low.w, high.y, high.w} : high;
}

// Like start_copy(), from an FP8 cache. Each run of codes lands where its first eight values belong.
template <int kDim, class RowsFrom>
__device__ __forceinline__ void start_copy_of_codes(SharedTile<Bf16, kMmaKeyBlock<kDim>, kDim>& tile,
                                                    int first, int end, int dim, RowsFrom rows_from) {
  const HeadRows<Fp8> page = rows_from(max(min(first + tile.template my_first_row<kWarps>(), end - 1), 0));
  for_my_runs(tile, [&](int row, int column) {
    start_small_copy(&tile.at(row, column), page[row % (kMmaKeyBlock<kDim> / kWarps)] + column,
                     first + row < end && column < dim);
  });
}

// By the lane that asked for them, once they have landed.
template <bool kPermutes, int kDim>
__device__ __forceinline__ void widen_codes(SharedTile<Bf16, kMmaKeyBlock<kDim>, kDim>& tile) {
  for_my_runs(tile, [&](int row, int column) {
    const uint4 codes = tile.at(row, column);
    put_run<kPermutes>(tile, row, column, widen_eight_fp8(codes.x, codes.y),
                       widen_eight_fp8(codes.z, codes.w));
  });
}

// With 32 rows scored any more at once, the assembler loads further ahead than the registers hold.
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
constexpr int kColumnsAtOnce = 16;
#else
constexpr int kColumnsAtOnce = 64;
#endif

// A warp's queries, which must have landed. Those of all but the narrowest heads stay in shared memory.
template <class T, int kDim>
struct Queries {
  using Share = WarpShare<kDim>;

  __device__ explicit Queries(Layout<T, kDim>& /*shared*/) {}

  __device__ __forceinline__ auto score(Layout<T, kDim>& shared) const {
    WarpTile<Share::kRows, kMmaKeyBlock<kDim>> scores{};
    constexpr int kAtOnce = Share::kRows == 16 ? 64 : kColumnsAtOnce;
#pragma unroll 1
    for (int column = 0; column < kDim; column += kAtOnce) {
      add_products<T, kAtOnce, false>(scores, left_in_shared(shared.queries.from(Share::first_row(), column)),
                                      shared.keys.from(0, column));
    }
    return scores;
  }
};

template <class T>
struct Queries<T, 64> {
  using Share = WarpShare<64>;

  Fragments<Share::kRows, 64, T> held;

  __device__ explicit Queries(Layout<T, 64>& shared) {
#pragma unroll
    for (int m = 0; m < Share::kRows / 16; ++m) {
#pragma unroll
      for (int k = 0; k < 64 / 16; ++k)
        load_left<false>(held.words[m][k], shared.queries.from(Share::first_row()), m, k);
    }
  }

  __device__ __forceinline__ auto score(Layout<T, 64>& shared) const {
    WarpTile<Share::kRows, kMmaKeyBlock<64>> scores{};
    add_products<T, 64, false>(scores, left_in_registers(held), shared.keys.from());
    return scores;
  }
};

template <class T, class Cached, class Share>
struct Plan {
  KeysAndValues<Cached> source;
  Seen seen;
  Span keys;  // That the block sees.
  Tile tile;
  int kv_head;
  int first_query;  // The warp's, as PackedQueries counts them.

  __device__ Plan(const AttentionOperands<T>& op, const Tile& tile)
      : Plan(op, PackedQueries<T>::template of_block<Share::kBlockRows>(op, tile)) {}

  __device__ Plan(const AttentionOperands<T>& op, const PackedQueries<T>& block)
      : source(op.template keys_and_values<Cached>(block.tile, block.kv_head)),
        seen(block.from(Share::first_row()).keys_seen(1),
             block.from(Share::first_row() + Share::kRows - 1).keys_seen(1),
             block.count() > Share::first_row(), op.key_mask != nullptr),
        keys(block.keys_seen(Share::kBlockRows)),
        tile(block.tile),
        kv_head(block.kv_head),
        first_query(block.first + Share::first_row()) {}
};

template <class T, class Cached, int kDim>
__global__ void __launch_bounds__(kThreads) forward(const __grid_constant__ AttentionOperands<T> op) {
  using Share = WarpShare<kDim>;
  constexpr int kKeyBlock = kMmaKeyBlock<kDim>;
  constexpr bool kWidens = !std::is_same_v<T, Cached>;
  begin_kernel();
  auto& shared = shared_memory<Layout<T, kDim>>();
  const int dim = op.heads.dim;

  for_my_tiles<Plan<T, Cached, Share>>(op, op.tiles, [&](const Plan<T, Cached, Share>& plan) {
    const auto mine = [&] { return PackedQueries<T>{op, plan.tile, plan.kv_head, plan.first_query}; };
    if (uniformly(mine().from(-Share::first_row()).count() <= 0)) return;
    const auto fetch = [&]<bool kKeys>(std::bool_constant<kKeys>, int first) {
      const auto rows_from = [&](int key) {
        return kKeys ? plan.source.keys_from(key) : plan.source.values_from(key);
      };
      auto& block = kKeys ? shared.keys : shared.values;
      if constexpr (kWidens) start_copy_of_codes(block, first, plan.keys.end, dim, rows_from);
      if constexpr (!kWidens) start_copy(block, first, plan.keys.end, dim, rows_from);
      commit_small_copies();
    };
    const auto await = [&]<bool kKeys>(std::bool_constant<kKeys>) {
      await_small_copies<0>();
      if constexpr (kWidens) widen_codes<kKeys>(kKeys ? shared.keys : shared.values);
      __syncthreads();
    };

    const int first_key = plan.keys.first / kKeyBlock * kKeyBlock;
    const auto copied = [&] {
      return mine().from(shared.queries.template my_first_row<kWarps>() - Share::first_row());
    };
    shared.queries.template start_copy<kWarps>(copied().count(), dim,
                                               [&](int row) { return copied().query(row); });
    fetch(OfKeys{}, first_key);
    await_small_copies<0>();
    __syncwarp();
    if constexpr (kWidens) {
      for_my_runs(shared.queries, [&, &rows = shared.queries](int row, int column) {
        put_run<true>(rows, row, column, rows.at(row, column), rows.at(row, column + 8));
      });
      __syncwarp();
    }
    const Queries<T, kDim> queries(shared);

    OnlineSoftmax<Share::kRows / 8> softmax(op.scale);
    WarpTile<Share::kRows, Share::kColumns> mixed{};
#pragma unroll 1
    for (int first = first_key;; first += kKeyBlock) {
      await(OfKeys{});
      fetch(OfValues{}, first);
      auto scores = queries.score(shared);
      if (!plan.seen.all_of(first, kKeyBlock))
        mask_keys(scores, op, plan.tile, first, [&](int row) { return mine().place(opaque(row)); });
      softmax.weigh(scores);
      softmax.decay(mixed);
      const Fragments<Share::kRows, kKeyBlock, T> weights(scores);

      await(OfValues{});
      const bool is_last = uniformly(first + kKeyBlock >= plan.keys.end);
      if (!is_last) fetch(OfKeys{}, first + kKeyBlock);
      add_products<T, kKeyBlock, true>(mixed, left_in_registers(weights),
                                       shared.values.from(0, Share::first_column()));
      if (is_last) break;
    }

    softmax.finish(
        mixed, [&](int row) { return op.sink(mine().head(row)); },
        [&](int row, float log_sum) {
          if (Share::first_column() == 0) mine().report(row, log_sum);
        });
    Share::store(mixed, shared.queries, mine().count(), dim, [&](int row) { return mine().output(row); });
  });
}

}  // namespace

void add_mma_attention(Steps& steps, const Device& device, const AttentionProblem& problem) {
  for_mma_head(problem, [&]<class T, int kDim>(HeadType<T, kDim>) {
    auto kernel = forward<T, T, kDim>;
    if constexpr (std::is_same_v<T, Bf16>) kernel = if_fp8(problem.cache) ? forward<T, Fp8, kDim> : kernel;
    const Grid grid{packed_blocks(problem, Tile::kRows, WarpShare<kDim>::kBlockRows), kThreads,
                    sizeof(Layout<T, kDim>)};
    steps.add(bind_kernel("mma_attention", device, kernel, grid, problem));
  });
}

}  // namespace tonic::gpu
