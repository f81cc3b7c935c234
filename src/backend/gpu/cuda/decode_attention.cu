// Attention for a step in which each sequence has one new token, on mma.sync, for head dimensions 64 and 128
// and a cache in bf16 or FP8. It gives the bits of the training forward: see online_softmax.cuh.
//
// A cluster takes up to eight query heads of one token and KV head, in rounds of one key block for each of
// its thread blocks. A round passes three stages, with the cluster's barrier between them, so three overlap:
//
//   score   Split by keys. Each scoring warp takes one run, and publishes its largest score.
//   weigh   The same warps. A block's weights are relative to the largest score up to its end, which is a
//           maximum over what was published. They publish the weights and their sum.
//   mix     Split by columns. Each mixing warp takes every block's weights, in order, into one accumulator.
//
// Only the last stage is a chain, of eight dependent products for each key block. With enough sequences to
// fill the GPU, a cluster is a single thread block.

#include "backend/gpu/cuda/matrix_kernels.h"
#include "backend/gpu/cuda/mma.cuh"
#include "backend/gpu/cuda/online_softmax.cuh"
#include "backend/gpu/cuda/widen.cuh"
#include "backend/gpu/pages.cuh"

namespace tonic::gpu {
namespace {

constexpr int kRows = 8;
constexpr int kScorers = kRunsInBlock;
constexpr int kChunkBytes = 16;

// What one run's scoring warp hands to the mixing warps, for each lane.
struct RunWeights {
  struct alignas(16) Totals {
    float decays[2];  // Of the two query heads that the lane mixes.
    float largest;
    float sum;
  };

  uint4 pairs[kWave];
  Totals totals[kWave];
};

// A thread block's shared memory, and the sizes that follow from it.
template <class T, int kDimension, int kThreadBlocks>
struct Layout {
  using Cached = T;
  static constexpr int kDim = kDimension;
  static constexpr int kCluster = kThreadBlocks;
  static constexpr bool kFp8 = std::is_same_v<T, Fp8>;
  static constexpr int kInChunk = kChunkBytes / sizeof(T);
  static constexpr int kChunks = kDim / kInChunk;
  static constexpr int kMixers = kCluster == 1 ? 4 : 1;
  static constexpr int kThreads = (kScorers + kMixers) * kWave;
  static constexpr int kMixedColumns = kDim / kCluster / kMixers;
  static constexpr int kSpareStages = kChunks == 16 ? 0 : 1;  // Two layouts fit a multiprocessor.

  // The padding puts eight consecutive rows in different banks.
  struct alignas(kChunkBytes) Row {
    T values[kDim + kInChunk];
  };

  // A run's values as the left operands of products, for each sixteen columns. FP8 is still narrow.
  static constexpr int kPieces = sizeof(T);
  union Values {
    Row rows[kRunKeys];
    uint4 fragments[kDim / 16][kPieces][kWave];
  };

  Row keys[kSpareStages + 1][kScorers][kRunKeys];
  Values values[kSpareStages + 2][kScorers];
  float largest[2][kScorers][kRows];  // These two are for even and odd rounds.
  RunWeights weights[2][kScorers];
};

template <class T>
struct Operands {
  Matrix<Bf16> queries;
  const Tile* tiles;
  const int32_t* tile_count;
  Matrix<T> cache;
  const int32_t* page_table;
  const Bf16* sinks;
  Matrix<Bf16> out;
  Matrix<float> log_sums;
  Heads heads;
  float scale;
  int window;
  bool beside_prompts;  // Then tiles of several rows are another kernel's.

  explicit Operands(const Attention& op)
      : queries(op.qkv),
        tiles(op.tiles.data<Tile>()),
        tile_count(op.tile_count.data<int32_t>()),
        cache(op.cache),
        page_table(op.page_table.data<int32_t>()),
        sinks(op.sinks.data<Bf16>()),
        out(op.out),
        log_sums(op.log_sums),
        heads(op.heads),
        scale(op.scale),
        window(op.window > 0 ? op.window : INT32_MAX),
        beside_prompts(!op.is_decoding()) {}
};

// A cluster's work, as one lane sees it. Rows that have no query head of their own repeat the first.
struct Query {
  int token;
  int kv_head;
  int head;
  bool exists;
  const int32_t* pages;
  int first_key;
  int end_key;
  bool is_settled;  // This step stores none of its keys but the last.

  __device__ int page_of(unsigned key) const { return pages[key / kPageTokens]; }
  __device__ bool sees(int key) const { return static_cast<unsigned>(key - first_key) < end_key - first_key; }
};

// The last round ends with the last key block, so the first may start with some that hold nothing.
template <int kCluster>
struct Rounds {
  int count;
  int first_block;
  int empty_blocks;

  __device__ explicit Rounds(const Query& query) {
    const int end_block = (query.end_key + kKeyBlock - 1U) / kKeyBlock;
    const unsigned blocks = end_block - static_cast<unsigned>(query.first_key) / kKeyBlock;
    count = (blocks + kCluster - 1) / kCluster;
    first_block = end_block - count * kCluster;
    empty_blocks = count * kCluster - blocks;
  }
};

// Orders only shared memory, and so spares the round trip to the L2 cache that a full fence makes.
template <int kCluster>
__device__ __forceinline__ void next_stage() {
  __syncwarp();
  asm volatile("barrier.sync.aligned 0;" ::: "memory");
  if constexpr (kCluster > 1) {
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;\n"
        "barrier.cluster.arrive.relaxed.aligned;\n"
        "barrier.cluster.wait.aligned;" ::
            : "memory");
  }
}

// A round's runs are dealt to the thread blocks in turn, so that a short sequence occupies them all.
template <class Shared>
__device__ __forceinline__ const Shared& owner_of(const Shared& shared, unsigned run) {
  if constexpr (Shared::kCluster == 1) return shared;
  return *static_cast<const Shared*>(__cluster_map_shared_rank(&shared, run % Shared::kCluster));
}

// What the lanes of another row of the scores hold.
template <class Value>
__device__ __forceinline__ Value of_row(Value value, int row) {
  return __shfl_sync(~0U, value, row * Scores::kLanesInRow);
}

// A warp's copies of one head's keys or values: its run of each round. Those that the query does not see
// become zeros, as their slots may hold NaN.
template <class Shared>
class RunStream {
 public:
  using T = typename Shared::Cached;

  // `head` counts through the keys and then the values.
  __device__ RunStream(const Operands<T>& op, const Query& query, int head, int first_key)
      : query_(query),
        head_(cached_head(op.cache, Shared::kDim, 0, head, 0)),
        page_elements_(op.cache.cols),
        key_(first_key + lane_index() / kLanesInPage * kPageTokens) {
    look_up();
  }

  // Starts the next run on its way to the L2 cache, or that of a head further on.
  __device__ void prefetch_run(int heads_on) const {
    constexpr int kElements = kPageTokens * Shared::kDim;
    if (lane_index() % kLanesInPage == 0 && key_ < query_.end_key && key_ + kPageTokens > query_.first_key)
      prefetch(page() + heads_on * kElements, kElements * sizeof(T));
  }

  __device__ void start_copy(typename Shared::Row* run) {
    const int place = lane_index() % kLanesInPage / Shared::kChunks;
    const int column = lane_index() % Shared::kChunks * Shared::kInChunk;
    const T* source = page() + place * Shared::kDim + column;
    asm("" : "+l"(source));  // Or each row's address is worked out afresh.
    run += lane_index() / kLanesInPage * kPageTokens + place;
#pragma unroll
    for (int row = 0; row < kPageTokens; row += kLanesInPage / Shared::kChunks) {
      start_small_copy(run[row].values + column, source + row * Shared::kDim,
                       query_.sees(key_ + place + row) ? kChunkBytes : 0);
    }
    key_ += Shared::kCluster * kKeyBlock;
    look_up();
  }

 private:
  static constexpr int kLanesInPage = kWave * kPageTokens / kRunKeys;

  __device__ const T* page() const { return head_ + int64_t{page_} * page_elements_; }
  __device__ void look_up() { page_ = query_.page_of(min(max(key_, 0), query_.end_key - 1)); }

  const Query& query_;
  const T* head_;
  int page_elements_;
  int key_;
  int page_;
};

// FP8 keys reach a lane as four neighbouring columns of each sixteen, so the query follows suit. One product
// sums its sixteen terms at once, in no order.
template <class Shared>
__device__ __forceinline__ Fragments<16, Shared::kDim> load_query(const Bf16* row) {
  Fragments<16, Shared::kDim> query{};
  const auto* pairs = reinterpret_cast<const uint32_t*>(row) + lane_index() % 4 * (Shared::kFp8 ? 2 : 1);
#pragma unroll
  for (int k = 0; k < Shared::kDim / 16; ++k) {
    query.words[0][k][0] = pairs[8 * k];
    query.words[0][k][2] = pairs[8 * k + (Shared::kFp8 ? 1 : 4)];
  }
  return query;
}

template <class Shared>
__device__ __forceinline__ WarpTile<16, kRunKeys> score_run(const Fragments<16, Shared::kDim>& query,
                                                            const typename Shared::Row* keys) {
  if constexpr (Shared::kFp8) {
    WarpTile<16, kRunKeys> scores{};
#pragma unroll
    for (int k = 0; k < Shared::kDim / 16; ++k) {
      uint32_t codes[4];
      load_fragments(codes, keys[lane_index()].values + 16 * k);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        add_block(scores, 0, n, query.words[0][k],
                  {widen_fp8<0, 1>(codes[2 * n]), widen_fp8<2, 3>(codes[2 * n]),
                   widen_fp8<0, 1>(codes[2 * n + 1]), widen_fp8<2, 3>(codes[2 * n + 1])});
      }
    }
    return scores;
  } else {
    return dot_rows<kRunKeys>(query, [&](int key, int column) { return keys[key].values + column; });
  }
}

// One piece of a run's values in sixteen columns, transposed. In bf16 that is sixteen keys, and in FP8 all.
template <class Shared>
__device__ __forceinline__ uint4 load_piece(const typename Shared::Values& values, int column, int piece) {
  const int lane = lane_index();
  uint32_t words[4];
  load_transposed_fragments(words, Shared::kFp8 ? values.rows[lane].values + column
                                                : values.rows[16 * piece + lane / 16 * 8 + lane % 8].values +
                                                      column + lane / 8 % 2 * 8);
  return {words[0], words[1], words[2], words[3]};
}

// Another multiprocessor cannot transpose as it loads. Nor can it fetch its columns from the cache itself:
// a multiprocessor's loads are bound by the number of cache lines that they touch.
template <class Shared>
__device__ __forceinline__ void transpose(typename Shared::Values& values) {
  if constexpr (Shared::kCluster > 1) {
    constexpr int kPieces = Shared::kPieces;
    uint4 pieces[Shared::kDim / 16 * kPieces];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < std::size(pieces); ++i)
      pieces[i] = load_piece<Shared>(values, i / kPieces * 16, i % kPieces);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < std::size(pieces); ++i)
      values.fragments[i / kPieces][i % kPieces][lane_index()] = pieces[i];
  }
}

// The scoring warps also do all the copying. Their commits alternate between keys and values.
template <class Shared>
__device__ __forceinline__ void score_and_weigh(Shared& shared, const Operands<typename Shared::Cached>& op,
                                                const Query& query) {
  constexpr int kCluster = Shared::kCluster;
  constexpr int kSpare = Shared::kSpareStages;
  const Rounds<kCluster> rounds(query);
  const int my_run = wave_index() * kCluster + blockIdx.x % kCluster;
  const int my_row = Scores::row(0);
  const auto first_key_in = [&](int round) {
    return (rounds.first_block + round * kCluster) * kKeyBlock + my_run * kRunKeys;
  };
  const auto keys_of = [&](unsigned round) { return shared.keys[round % (kSpare + 1)][wave_index()]; };
  const auto values_of = [&](unsigned round) -> auto& {
    return shared.values[round % (kSpare + 2)][wave_index()];
  };

  RunStream<Shared> keys(op, query, query.kv_head, first_key_in(0));
  RunStream<Shared> values(op, query, op.heads.kv + query.kv_head, first_key_in(0));
  const auto copy_keys = [&](int round) {
    if (round < rounds.count) keys.start_copy(keys_of(round));
    commit_small_copies();
  };
  const auto copy_values = [&](int round) {
    if (round < rounds.count) values.start_copy(values_of(round).rows);
    commit_small_copies();
  };
  const auto prefetch_next = [&] {
    if (kCluster == 1) return;
    keys.prefetch_run(0);
    keys.prefetch_run(op.heads.kv);
  };

  // The first rounds are copied while this step's projection is still running. If they hold its key and
  // value, those are read again: half of the warp takes each.
  const int last_round = rounds.count - 1;
  const unsigned newest = query.end_key - 1 - first_key_in(last_round);
  const bool patches = last_round <= kSpare && newest < kRunKeys && lane_index() % 16 < Shared::kChunks;
  const bool patches_values = lane_index() >= 16;
  const int column = lane_index() % 16 * Shared::kInChunk;
  const auto* stored = cached_head(op.cache, Shared::kDim, query.page_of(query.end_key - 1),
                                   patches_values * op.heads.kv + query.kv_head, newest % kPageTokens);
  if (!query.is_settled) wait_for_earlier_kernels();
#pragma unroll 1
  for (int round = 0; round <= kSpare; ++round) {
    copy_keys(round);
    copy_values(round);
  }
  prefetch_next();
  wait_for_earlier_kernels();
  const auto left = load_query<Shared>(op.queries[query.token] + query.head * Shared::kDim);
  if (__any_sync(~0U, patches)) {
    const uint4 chunk = patches ? __ldcg(reinterpret_cast<const uint4*>(stored + column)) : uint4{};
    await_small_copies<0>();
    __syncwarp();
    auto* rows = patches_values ? values_of(last_round).rows : keys_of(last_round);
    if (patches) *reinterpret_cast<uint4*>(rows[newest].values + column) = chunk;
  }

  OnlineSoftmax<1> softmax(op.scale);
  float largest = kLowestScore;
  for (int round = 0; round < rounds.count; ++round) {
    await_small_copies<2 * kSpare + 1>();
    __syncwarp();
    auto scores = score_run<Shared>(left, keys_of(round));
    __syncwarp();
    copy_keys(round + kSpare + 1);

    const int first_key = first_key_in(round);
    float* weights = scores.values[0];
    float own = -INFINITY;
#pragma unroll
    for (int j = 0; j < scores.kMyCols; ++j) {
      if (!query.sees(first_key + scores.col(j))) weights[j] = -INFINITY;
      own = fmaxf(own, weights[j]);
    }
    own = wave_reduce<Scores::kLanesInRow>(own, Max{});
    if (Scores::col(0) == 0) shared.largest[round % 2][wave_index()][my_row] = own;
    if (round > 0) {
      await_small_copies<2 * kSpare + 1>();
      transpose<Shared>(values_of(round - 1));
    }
    next_stage<kCluster>();

    // Each of a row's four lanes looks at one run of every block.
    float before_mine = largest;
    float through_mine = largest;
#pragma unroll
    for (int block = 0; block < kCluster; ++block) {
      const unsigned run = block * kRunsInBlock + lane_index() % kRunsInBlock;
      largest = fmaxf(largest, owner_of(shared, run).largest[round % 2][run / kCluster][my_row]);
      if (block < my_run / kRunsInBlock) before_mine = largest;
      if (block <= my_run / kRunsInBlock) through_mine = largest;
    }
    copy_values(round > 0 ? round + kSpare : rounds.count);
    prefetch_next();
    through_mine = wave_reduce<Scores::kLanesInRow>(through_mine, Max{});
    softmax.raise(0, wave_reduce<Scores::kLanesInRow>(before_mine, Max{}));
    softmax.raise(0, through_mine);
    const float sum = softmax.weigh_run(weights, through_mine);
    RunWeights& published = shared.weights[round % 2][wave_index()];
    published.pairs[lane_index()] = {pack_bf16(weights[0], weights[1]), pack_bf16(weights[2], weights[3]),
                                     pack_bf16(weights[4], weights[5]), pack_bf16(weights[6], weights[7])};
    const auto decay = [&](int j) { return of_row(softmax.decay_of(0), Scores::col(j)); };
    published.totals[lane_index()] = {{decay(0), decay(1)}, through_mine, sum};
  }
  await_small_copies<0>();
  transpose<Shared>(values_of(last_round));
  next_stage<kCluster>();
}

// What a mixing warp needs of one key block.
template <class Shared>
struct MixedBlock {
  static constexpr int kSlabs = Shared::kMixedColumns / 16;

  uint4 values[kRunsInBlock][kSlabs][Shared::kPieces];
  uint4 weights[kRunsInBlock];
  RunWeights::Totals first;
  Floats<kRunsInBlock> sums;

  // `source` is the lane whose weights this one takes.
  __device__ __forceinline__ void fetch(const Shared& shared, unsigned round, unsigned block,
                                        int first_column, int source) {
#pragma unroll
    for (int i = 0; i < kRunsInBlock; ++i) {
      const unsigned run = block * kRunsInBlock + i;
      const Shared& owner = owner_of(shared, run);
      const RunWeights& published = owner.weights[round % 2][run / Shared::kCluster];
      const auto& copied = owner.values[round % (Shared::kSpareStages + 2)][run / Shared::kCluster];
      if (i == 0) first = published.totals[source];
      weights[i] = published.pairs[source];
      sums[i] = published.totals[source].sum;
#pragma unroll
      for (int n = 0; n < kSlabs * Shared::kPieces; ++n) {
        const int column = first_column + n / Shared::kPieces * 16;
        const int piece = n % Shared::kPieces;
        values[i][n / Shared::kPieces][piece] = Shared::kCluster == 1
                                                    ? load_piece<Shared>(copied, column, piece)
                                                    : copied.fragments[column / 16][piece][lane_index()];
      }
    }
  }

  // The values are the left operand, so `mixed` has a row for each of their columns and a column for each
  // query head. FP8 values reach a lane as two neighbours: of each sixteen, the even columns come first.
  template <class Mixed>
  __device__ __forceinline__ void add_to(Mixed& mixed) const {
    mixed.for_each([&](float& value, int, int j) { value *= first.decays[j]; });
#pragma unroll
    for (int k = 0; k < kKeyBlock / 16; ++k) {
      const auto half = [&](const uint4& words) {
        return k % 2 == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w};
      };
#pragma unroll
      for (int m = 0; m < kSlabs; ++m) {
        if constexpr (Shared::kFp8) {
          const auto [low, high] = half(values[k / 2][m][0]);
          add_half_block(
              mixed, m, 0,
              {widen_fp8<0, 2>(low), widen_fp8<1, 3>(low), widen_fp8<0, 2>(high), widen_fp8<1, 3>(high)},
              half(weights[k / 2]));
        } else {
          const uint4& left = values[k / 2][m][k % 2];
          add_half_block(mixed, m, 0, {left.x, left.y, left.z, left.w}, half(weights[k / 2]));
        }
      }
    }
  }
};

template <class Shared>
__device__ __forceinline__ void mix(Shared& shared, const Operands<typename Shared::Cached>& op,
                                    const Query& query) {
  constexpr int kCluster = Shared::kCluster;
  const int first_column = (blockIdx.x % kCluster + wave_index() - kScorers) * Shared::kMixedColumns;
  const int source = query.exists ? lane_index() : lane_index() % Scores::kLanesInRow;
  wait_for_earlier_kernels();
  const float sink = op.sinks == nullptr ? -INFINITY : static_cast<float>(op.sinks[query.head]);

  OnlineSoftmax<1> softmax(op.scale);
  WarpTile<Shared::kMixedColumns, kRows> mixed{};
  next_stage<kCluster>();
  const Rounds<kCluster> rounds(query);
  for (int round = 0; round < rounds.count; ++round) {
    next_stage<kCluster>();

    // A block takes as long to come from other multiprocessors as the one before takes to mix.
    const int first = round == 0 ? rounds.empty_blocks : 0;
    MixedBlock<Shared> fetched[2];
    fetched[0].fetch(shared, round, first, first_column, source);
    fetched[1] = fetched[0];
#pragma unroll
    for (int block = 0; block < kCluster; ++block) {
      if (block + 1 < kCluster && block < first) continue;
      if (block + 1 < kCluster)
        fetched[(block + 1) % 2].fetch(shared, round, block + 1, first_column, source);
      fetched[block % 2].add_to(mixed);
      softmax.raise(0, fetched[block % 2].first.largest);
      softmax.add_runs(0, fetched[block % 2].sums);
    }
  }

  WarpTile<16, 8> factors{{{1}}};
  softmax.finish(
      factors, [&](int) { return sink; },
      [&](int, float log_sum) {
        if (op.log_sums && query.exists && first_column == 0) op.log_sums[query.token][query.head] = log_sum;
      });
#pragma unroll
  for (int j = 0; j < mixed.kMyCols; ++j) {
    const float factor = of_row(factors.values[0][0], mixed.col(j));
    const int head = of_row(query.exists ? query.head : -1, mixed.col(j));
    if (head < 0) continue;
    Bf16* out = op.out[query.token] + head * Shared::kDim + first_column;
#pragma unroll
    for (int i = 0; i < mixed.kMyRows; ++i)
      out[Shared::kFp8 ? i / 2 * 16 + 2 * mixed.row(0) + i % 2 : mixed.row(i)] =
          Bf16(mixed.values[i][j] * factor);
  }
}

// Along x, a cluster for each KV head and each kRows of its query heads. Along y, the tiles.
template <class Shared>
__global__ void __cluster_dims__(Shared::kCluster) __launch_bounds__(Shared::kThreads, 2)
    decode_attention(const __grid_constant__ Operands<typename Shared::Cached> op) {
  auto& shared = shared_memory<Shared>();
  if (op.beside_prompts)
    wait_for_earlier_kernels();  // So no later kernel starts before their keys are stored.
  admit_next_kernel();
  const int kv_head = blockIdx.x / Shared::kCluster % op.heads.kv;
  const int first_in_group = blockIdx.x / Shared::kCluster / op.heads.kv * kRows;
  const bool exists = first_in_group + Scores::row(0) < op.heads.group();
  const int head = kv_head * op.heads.group() + first_in_group + (exists ? Scores::row(0) : 0);

  for (int index = blockIdx.y, count = *op.tile_count; index < count; index += gridDim.y) {
    const Tile tile = op.tiles[index];
    if (tile.rows > 1 && op.beside_prompts) continue;
    for (int place = 0; place < tile.rows; ++place) {
      const int end = tile.first_position + place + 1;
      const Query query{.token = tile.first_row + place,
                        .kv_head = kv_head,
                        .head = head,
                        .exists = exists,
                        .pages = op.page_table + tile.first_page,
                        .first_key = max(end - op.window, 0),
                        .end_key = end,
                        .is_settled = !op.beside_prompts && tile.rows == 1};
      if (wave_index() < kScorers) {
        score_and_weigh(shared, op, query);
      } else {
        mix(shared, op, query);
      }
      next_stage<Shared::kCluster>();  // Until here, others may be reading this thread block's weights.
    }
  }
  wait_for_earlier_kernels();
}

template <class T, int kDim>
Kernel bind_decode(const Device& device, const Attention& op) {
  constexpr int64_t kTallestGrid = 65535;
  const int64_t across = ceil_div(op.heads.group(), kRows) * op.heads.kv;
  const int64_t tiles = std::min(op.tiles.rows, kTallestGrid);
  const auto bind = [&]<class Shared>(const char* name, Shared*) {
    return bind_kernel(name, device, decode_attention<Shared>,
                       {blocks(across * Shared::kCluster, tiles), Shared::kThreads, sizeof(Shared)}, op);
  };
  if (across * op.page_table.rows <= device.multiprocessors / 8)
    return bind("split_decode_attention", static_cast<Layout<T, kDim, kDim / 16>*>(nullptr));
  return bind("decode_attention", static_cast<Layout<T, kDim, 1>*>(nullptr));
}

}  // namespace

Kernel prepare_decode_attention(const Device& device, const Attention& op) {
  const auto with = [&]<class T>(T) {
    return op.heads.dim == 64 ? bind_decode<T, 64>(device, op) : bind_decode<T, 128>(device, op);
  };
  return op.cache.dtype == DType::fp8 ? with(Fp8{}) : with(Bf16{});
}

}  // namespace tonic::gpu
