// Decode attention for a few sequences, with each one's keys split across a cluster. See
// decode.cuh.
//
// The cluster has a thread block for each strip of the values' columns, and works in rounds of as many key
// blocks. A round's runs are dealt to the thread blocks in turn, so that a short sequence occupies them all.
// Scoring warps push what they publish to every thread block, since a warp's loads from another
// multiprocessor go one at a time. Each thread block has one mixing warp, and four that fetch its strip.

#include "backend/gpu/cuda/attention/decode.cuh"

namespace tonic::gpu::decoding {
namespace {

// A page is a small copy, and one warp cannot issue them fast enough.
constexpr int kFetchers = 4;

// One strip of a run's values.
template <class T, int kStrip>
struct alignas(128) RunStrip {
  static constexpr int kInChunk = sizeof(uint4) / sizeof(T);

  uint4 chunks[kRunKeys][kStrip / kInChunk];

  __device__ uint4& at(unsigned key, unsigned column) { return chunks[key][column / kInChunk]; }
};

template <class T, int kDim>
struct Layout {
  static constexpr int kCluster = cluster_for(kDim);
  static constexpr int kStrip = kDim / kCluster;
  static constexpr int kKeyBlock = kWgmmaKeyBlock<kDim>;
  static constexpr int kRunsInBlock = kKeyBlock / kRunKeys;
  static constexpr int kScorers = kRunsInBlock;
  static constexpr int kThreads = (kScorers + 1 + kFetchers) * kWave;
  static constexpr unsigned kKeyStages = kSpareStages<T, kDim, kKeyBlock> + 1;
  static constexpr unsigned kValueStages = kKeyStages + 1;
  static constexpr unsigned kWeightStages = kDim == 64 ? 2 : 1;

  using Strip = RunStrip<T, kStrip>;

  RunRows<T, kDim> keys[kKeyStages][kScorers];
  Strip values[kValueStages][kCluster][kRunsInBlock];
  BlockStep steps[kWeightStages][kCluster];
  alignas(16) float largest[2][kCluster][kRows][kRunsInBlock];

  Barrier values_landed[kValueStages];
  Barrier values_used[kValueStages];
  Barrier weights_landed[kWeightStages];
  Barrier weights_used[kWeightStages];  // By every thread block.

  // These need no sign that they have been used: a warp pushes a round's only once it has the last round's
  // from all the others, who have then done with the one before that.
  Barrier largest_landed[2];

  // The weights follow, with room for the rows that exist. With up to four, a product fits beside all this.
  static int bytes(int rows) {
    return sizeof(Layout) + kWeightStages * kCluster * kRunsInBlock * RunWeights::bytes_of_run(rows);
  }

  __device__ RunWeights weights(int stage, int rows) {
    return RunWeights(this + 1, rows).from(stage * kCluster * kRunsInBlock);
  }

  __device__ void init() {
    for (Barrier& barrier : values_landed) barrier.init(kFetchers * kWave);
    for (Barrier& barrier : values_used) barrier.init(kWave);
    for (Barrier& barrier : weights_landed) barrier.init(kScorers * kWave);
    for (Barrier& barrier : weights_used) barrier.init(kWave + kCluster - 1);
    for (Barrier& barrier : largest_landed) barrier.init(1);
  }
};

// A query's last round ends with its last key block, so the first may start with some that hold nothing.
// Rounds are numbered on from those of the thread block's earlier queries.
template <int kDim>
struct Rounds {
  static constexpr int kCluster = cluster_for(kDim);
  static constexpr int kKeyBlock = kWgmmaKeyBlock<kDim>;
  static constexpr int kKeys = kCluster * kKeyBlock;

  unsigned first;
  unsigned end;
  int first_key;
  int empty_blocks;

  __device__ Rounds(const Query& query, unsigned earlier) : first(earlier) {
    const unsigned blocks = query.end_block(kKeyBlock) - query.first_block(kKeyBlock);
    const int count = (blocks + kCluster - 1) / kCluster;
    end = first + count;
    first_key = query.end_block(kKeyBlock) * kKeyBlock - count * kKeys;
    empty_blocks = count * kCluster - blocks;
  }

  __device__ int first_key_in(unsigned round) const { return first_key + (round - first) * kKeys; }
  __device__ int empty_blocks_in(unsigned round) const { return round == first ? empty_blocks : 0; }
};

__device__ __forceinline__ uint32_t address_in(int rank, const void* local) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// Stores to a target's counterpart in a thread block of the cluster, where the bytes count towards `landed`.
__device__ __forceinline__ void push(int rank, float& target, float value, Barrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                   address_in(rank, &target)),
               "f"(value), "r"(address_in(rank, &landed))
               : "memory");
}

__device__ __forceinline__ void push(int rank, uint4& target, const uint4& value, Barrier& landed) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
          address_in(rank, &target)),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(address_in(rank, &landed))
      : "memory");
}

template <int kRuns>
__device__ __forceinline__ float largest_of(const float (&published)[kRuns]) {
  const Floats<kRuns> runs = load<kRuns>(published);
  float largest = runs[0];
#pragma unroll
  for (int run = 1; run < kRuns; ++run) largest = fmaxf(largest, runs[run]);
  return largest;
}

// Only the rows that exist are pushed.
template <class T, int kDim>
__device__ __forceinline__ void score_and_weigh(Layout<T, kDim>& shared, const Operands<T>& op,
                                                const Query& query, const Rounds<kDim>& rounds) {
  constexpr unsigned kKeyStages = Layout<T, kDim>::kKeyStages;
  constexpr unsigned kWeightStages = Layout<T, kDim>::kWeightStages;
  constexpr int kCluster = Layout<T, kDim>::kCluster;
  constexpr int kRunsInBlock = Layout<T, kDim>::kRunsInBlock;
  constexpr int kMySteps = kCluster / Layout<T, kDim>::kScorers;  // The warps share out a round's BlockSteps.
  const int my_first_step = wave_index() * kMySteps;
  const int rank = blockIdx.x % kCluster;
  const unsigned my_run = wave_index() * kCluster + rank;
  const int my_block = my_run / kRunsInBlock;
  const int row = Scores::row(0);
  const auto first_key_in = [&](unsigned round) {
    return rounds.first_key_in(round) + static_cast<int>(my_run) * kRunKeys;
  };
  const auto keys_of = [&](unsigned round) -> auto& { return shared.keys[round % kKeyStages][wave_index()]; };
  RowStream<T, kDim, Rounds<kDim>::kKeys> keys(op, query, query.kv_head, first_key_in(rounds.first));
  const auto copy_keys = [&](unsigned round) {
    if (round < rounds.end) keys.start_copy(keys_of(round));
    commit_small_copies();
  };

  // The first rounds are copied while this step's projection is still running.
  if (!query.is_settled) wait_for_earlier_kernels();
#pragma unroll 1
  for (int stage = 0; stage < kKeyStages; ++stage) copy_keys(rounds.first + stage);
  wait_for_earlier_kernels();
  const auto left = load_query<T, kDim>(op, query);
  if (rounds.end - rounds.first <= kKeyStages && query.ends_in_run(first_key_in(rounds.end - 1))) {
    const auto key = keys.load_newest();
    await_small_copies<0>();
    keys.put_newest(keys_of(rounds.end - 1), key);
  }

  OnlineSoftmax<1> softmax(op.scale);
  float largest = kLowestScore;
  for (unsigned round = rounds.first; round < rounds.end; ++round) {
    await_small_copies<kKeyStages - 1>();
    __syncwarp();
    auto scores = score_run(left, keys_of(round));
    const float own = largest_seen(scores, query, first_key_in(round));
    Barrier& largest_landed = shared.largest_landed[round % 2];
    if (threadIdx.x == 0)
      largest_landed.arrive_expecting(kCluster * kRunsInBlock * query.rows * sizeof(float));
#pragma unroll
    for (int other = lane_index() % Scores::kLanesInRow; other < kCluster; other += Scores::kLanesInRow) {
      if (query.exists())
        push(other, shared.largest[round % 2][my_block][row][my_run % kRunsInBlock], own, largest_landed);
    }
    __syncwarp();
    copy_keys(round + kKeyStages);

    largest_landed.wait(round / 2);
    const auto largest_in = [&](int block) {
      return largest_of(shared.largest[round % 2][block][query.exists() ? row : 0]);
    };
    float before_my_steps = largest;
    float through_my_block = largest;
#pragma unroll
    for (int block = 0; block < kCluster; ++block) {
      largest = fmaxf(largest, largest_in(block));
      if (block < my_first_step) before_my_steps = largest;
      if (block <= my_block) through_my_block = largest;
    }
    const LaneWeights weights(softmax, scores.values[0], through_my_block);

    const int stage = round % kWeightStages;
    Barrier& landed = shared.weights_landed[stage];
    shared.weights_used[stage].wait(round / kWeightStages - 1);
    if (query.exists() && my_block >= rounds.empty_blocks_in(round)) {
      const RunWeights published = shared.weights(stage, query.rows).from(my_run);
      const unsigned first = opaque(rank);
#pragma unroll
      for (int i = 0; i < kCluster; ++i) {
        push((first + i) % kCluster, published.my_pairs(), weights.pairs, landed);
        push((first + i) % kCluster, published.my_sum(), weights.sum, landed);
      }
    }
    const auto tops = each<kMySteps>([&](int i) { return largest_in(my_first_step + i); });
    float so_far = before_my_steps;
    softmax.raise(0, so_far);
#pragma unroll
    for (int i = 0; i < kMySteps; ++i)
      shared.steps[stage][my_first_step + i].take(softmax, so_far = fmaxf(so_far, tops[i]));
    const int my_bytes = (kCluster - rounds.empty_blocks_in(round)) * RunWeights::bytes_of_run(query.rows);
    landed.arrive_expecting(lane_index() == 0 ? my_bytes : 0);
  }
}

// A warp fetches every fourth run of a round, a page for each lane. Ordinary loads of so little from each row
// would fill the queue that the other warps' loads share. Pages that the query does not see become zeros. The
// last page holds the query's own value and may hold NaN, so it comes by hand.
template <class T, int kDim>
__device__ __forceinline__ void fetch_strip(Layout<T, kDim>& shared, const Operands<T>& op,
                                            const SliceMap& strips, const Query& query,
                                            const Rounds<kDim>& rounds) {
  using Shared = Layout<T, kDim>;
  using Strip = typename Shared::Strip;
  constexpr unsigned kStages = Shared::kValueStages;
  constexpr int kCluster = Shared::kCluster;
  const unsigned run = lane_index() / kPagesInRun * kFetchers + wave_index() - Shared::kScorers - 1;
  const int block = run / Shared::kRunsInBlock;
  const int place = lane_index() % kPagesInRun * kPageTokens;
  const int head = op.heads.kv + query.kv_head;
  const int first_column = blockIdx.x % kCluster * Shared::kStrip;
  const unsigned last_page_key = (query.end_key - 1) & -kPageTokens;

  if (!query.is_settled) wait_for_earlier_kernels();
  for (unsigned round = rounds.first; round < rounds.end; ++round) {
    auto& blocks = shared.values[round % kStages];
    Barrier& landed = shared.values_landed[round % kStages];
    const int key = rounds.first_key_in(round) + run * kRunKeys + place;
    const int row = (query.page_of(key) * 2 * op.heads.kv + head) * kPageTokens;
    const bool copies = block >= rounds.empty_blocks_in(round) && block < kCluster && key != last_page_key;
    shared.values_used[round % kStages].wait(round / kStages - 1);
    if (copies) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
          "[%4];" ::"r"(shared_address(&blocks[block][run % Shared::kRunsInBlock].at(place, 0))),
          "l"(&strips.map), "r"(first_column * int{sizeof(T)}),
          "r"(query.sees_page_from(key) ? row : -kPageTokens), "r"(shared_address(&landed))
          : "memory");
    }
    if (__any_sync(~0U, block < kCluster && key == last_page_key)) {
      constexpr int kChunks = Shared::kStrip / Strip::kInChunk;
      Strip& last = blocks[kCluster - 1][last_page_key / kRunKeys % Shared::kRunsInBlock];
      const T* page = cached_head(op.cache, op.heads.dim, query.last_page, head, 0) + first_column;
      wait_for_earlier_kernels();
#pragma unroll
      for (int done = 0; done < kPageTokens; done += kWave / kChunks) {
        const int in_page = done + lane_index() / kChunks;
        const int column = lane_index() % kChunks * Strip::kInChunk;
        const bool exists = last_page_key + in_page < query.end_key && first_column + column < op.heads.dim;
        const auto* source = reinterpret_cast<const uint4*>(page + in_page * op.heads.dim + column);
        if (in_page < kPageTokens)
          last.at(last_page_key % kRunKeys + in_page, column) = exists ? __ldcg(source) : uint4{};
      }
      publish_shared_writes();
    }
    landed.arrive_expecting(copies ? sizeof(Strip) / kPagesInRun : 0);
  }
}

template <class T, int kDim>
__device__ __forceinline__ void mix(Layout<T, kDim>& shared, const Operands<T>& op, const Query& query,
                                    const Rounds<kDim>& rounds) {
  constexpr int kCluster = Layout<T, kDim>::kCluster;
  constexpr int kStrip = Layout<T, kDim>::kStrip;
  const int rank = blockIdx.x % kCluster;
  wait_for_earlier_kernels();
  const float sink = op.sink(query.head);
  OnlineSoftmax<1> softmax(op.scale);
  WarpTile<kStrip, kRows> mixed{};
  for (unsigned round = rounds.first; round < rounds.end; ++round) {
    const int values = round % shared.kValueStages;
    const int weights = round % shared.kWeightStages;
    shared.values_landed[values].wait(round / shared.kValueStages);
    shared.weights_landed[weights].wait(round / shared.kWeightStages);
#pragma unroll 1
    for (int block = rounds.empty_blocks_in(round); block < kCluster; ++block) {
      mix_block<T>(mixed, softmax, shared.steps[weights][block],
                   shared.weights(weights, query.rows).from(block * shared.kRunsInBlock),
                   shared.values[values][block], 0);
    }
    __syncwarp();
    shared.values_used[values].arrive();
    shared.weights_used[weights].arrive();
    if (lane_index() < kCluster && lane_index() != rank) shared.weights_used[weights].arrive_in(lane_index());
  }
  write_output(op, query, softmax, mixed, sink, rank * kStrip);
}

template <class T, int kDim>
__global__ void __cluster_dims__(Layout<T, kDim>::kCluster) __launch_bounds__(Layout<T, kDim>::kThreads, 2)
    split_attention(const __grid_constant__ Operands<T> op, const __grid_constant__ SliceMap strips) {
  constexpr int kCluster = Layout<T, kDim>::kCluster;
  constexpr int kScorers = Layout<T, kDim>::kScorers;
  auto& shared = aligned_shared_memory<Layout<T, kDim>>();
  admit_next_kernel(op);
  if (threadIdx.x == 0) shared.init();
  __cluster_barrier_arrive();
  __cluster_barrier_wait();

  unsigned earlier = 0;
  for_my_queries(op, blockIdx.x / kCluster, [&](const Query& query) {
    const Rounds<kDim> rounds(query, earlier);
    earlier = rounds.end;
    if (wave_index() < kScorers) return score_and_weigh(shared, op, query, rounds);
    if (wave_index() == kScorers) return mix(shared, op, query, rounds);
    fetch_strip(shared, op, strips, query, rounds);
  });

  // No thread block may leave while others can still signal to it.
  if (wave_index() == kScorers && earlier > 0) {
    for (unsigned round = earlier - min(earlier, shared.kWeightStages); round < earlier; ++round)
      shared.weights_used[round % shared.kWeightStages].wait(round / shared.kWeightStages);
  }
}

}  // namespace

Kernel prepare_split_attention(const Device& device, const Attention& op) {
  return for_cache<64, 128, 256, 512>(op, [&]<class T>(T, auto dim) {
    using Shared = Layout<T, dim()>;
    const auto kernel = split_attention<T, dim()>;
    const Grid grid{grid_of(op, Shared::kCluster), Shared::kThreads,
                    Shared::bytes(std::min(op.heads.group(), kRows)) + kBoxAlignment};
    leave_shared_for_others(kernel);
    require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                    "allow clusters of 16");
    const Tensor rows = op.cache.view(0, op.cache.count() / op.heads.dim, op.heads.dim);
    return bind_kernel("split_attention", device, kernel, grid, op,
                       SlicesOf{rows, kPageTokens, Shared::kStrip});
  });
}

}  // namespace tonic::gpu::decoding
