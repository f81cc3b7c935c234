#pragma once

// What the two kernels for decoding share. Both are on mma.sync, for a cache in bf16 or FP8, and give the
// bits of the training forward: see online_softmax.cuh.
//
// They take up to kRows query heads of one token and KV head. A key block passes three stages, which overlap:
//
//   score   Split by keys. Each scoring warp takes one run, and publishes its largest score.
//   weigh   The same warps. A block's weights are relative to the largest score up to its end, which is a
//           maximum over what was published. They publish the weights and their sum.
//   mix     Split by columns. Each mixing warp takes every block's weights, in order, into one accumulator.
//
// Only the last stage is a chain, of one dependent product for each sixteen keys.

#include <array>

#include "backend/gpu/cuda/attention/online_softmax.cuh"
#include "backend/gpu/cuda/ptx/mma.cuh"
#include "backend/gpu/cuda/ptx/tma.cuh"
#include "backend/gpu/cuda/ptx/widen.cuh"
#include "backend/gpu/pages.cuh"

namespace tonic::gpu::decoding {

constexpr int kRows = 8;
constexpr int kPagesInRun = kRunKeys / kPageTokens;
constexpr int kSlab = 16;  // Columns of the values in one product.

template <class T>
constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;

// A run's keys or values.
template <class T, int kDim>
using RunRows = SharedTile<T, kRunKeys, kDim>;

// How many blocks are fetched ahead: as many as let two thread blocks share a Hopper's SM, and one fit on
// any.
template <class T, int kDim, int kBlock>
constexpr unsigned kSpareStages = kBlock * kDim * sizeof(T) > 16 << 10 ? 0 : 1;

// What scoring warps hand to the mixing warps: for each run, a LaneWeights for each lane of the rows that
// exist. The other lanes read the last of these, and their results are dropped.
class RunWeights {
 public:
  __host__ __device__ static constexpr int bytes_of_run(int rows) {
    return rows * Scores::kLanesInRow * (sizeof(uint4) + sizeof(float));
  }

  __device__ RunWeights(void* first, int rows) : first_(static_cast<std::byte*>(first)), rows_(rows) {}

  __device__ RunWeights from(int run) const { return {first_ + run * bytes_of_run(rows_), rows_}; }
  __device__ uint4& my_pairs() const { return reinterpret_cast<uint4*>(first_)[my_place()]; }
  __device__ float& my_sum() const {
    return reinterpret_cast<float*>(first_ + rows_ * Scores::kLanesInRow * sizeof(uint4))[my_place()];
  }

 private:
  __device__ int my_place() const { return min(lane_index(), rows_ * Scores::kLanesInRow - 1); }

  std::byte* first_;
  int rows_;
};

// Where a key block leaves each row's softmax.
struct alignas(8) BlockStep {
  float decays[kRows];
  float largest[kRows];

  // Takes a row's softmax through the block. The first of the row's lanes writes.
  __device__ __forceinline__ void take(OnlineSoftmax<1>& softmax, float largest_so_far) {
    softmax.raise(0, largest_so_far);
    if (Scores::col(0) != 0) return;
    decays[Scores::row(0)] = softmax.decay_of(0);
    largest[Scores::row(0)] = largest_so_far;
  }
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
  StepKind kind;  // In prefill, tiles of several rows are another kernel's.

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
        kind(op.kind) {}

  __device__ float sink(int head) const {
    return sinks == nullptr ? -INFINITY : static_cast<float>(sinks[head]);
  }
};

// One token's work, as one lane sees it. Rows that have no query head of their own repeat the first.
struct Query {
  int token;
  int kv_head;
  int head;
  int rows;
  const int32_t* pages;
  int last_page;
  int first_key;
  int end_key;
  bool is_settled;  // This step stores none of its keys but the last.

  __device__ bool exists() const { return Scores::row(0) < rows; }
  __device__ bool ends_in_run(int key) const { return static_cast<unsigned>(end_key - 1 - key) < kRunKeys; }
  __device__ int first_block(unsigned block_keys) const { return first_key / block_keys; }
  __device__ int end_block(unsigned block_keys) const { return (end_key + block_keys - 1) / block_keys; }
  __device__ int page_of(int key) const {
    return pages[min(max(key, 0), end_key - 1) / unsigned{kPageTokens}];
  }
  __device__ bool sees(int key) const { return static_cast<unsigned>(key - first_key) < end_key - first_key; }
  __device__ bool sees_page_from(int key) const { return key < end_key && key + kPageTokens > first_key; }
};

// The first statement of a kernel. The cache is read early only in decoding, and no such kernel starts
// before the keys of any other kind of step are stored.
template <class T>
__device__ __forceinline__ void admit_next_kernel(const Operands<T>& op) {
  if (op.kind != StepKind::decode) wait_for_earlier_kernels();
  gpu::admit_next_kernel();
}

// Along the grid's x axis lie the teams: one for each KV head and each kRows of its query heads.
// Along y lie the tiles, and along z their rows.
inline int64_t teams_of(const Attention& op) { return ceil_div(op.heads.group(), kRows) * op.heads.kv; }

inline dim3 grid_of(const Attention& op, int blocks_in_team) {
  constexpr int64_t kTallestGrid = 65535;
  dim3 grid = blocks(teams_of(op) * blocks_in_team, std::min(op.tiles.rows, kTallestGrid));
  grid.z = op.queries;
  return grid;
}

// The tiles and the page table come from the host, so they can be read early.
template <class T, class Visit>
__device__ __forceinline__ void for_my_queries(const Operands<T>& op, unsigned team, Visit visit) {
  const int kv_head = team % op.heads.kv;
  const int first_in_group = team / op.heads.kv * kRows;
  const int rows = min(op.heads.group() - first_in_group, kRows);
  const int head = kv_head * op.heads.group() + first_in_group + (Scores::row(0) < rows ? Scores::row(0) : 0);
  for (int index = blockIdx.y; index < *op.tile_count; index += gridDim.y) {
    const Tile tile = op.tiles[index];
    if (tile.rows > 1 && op.kind == StepKind::prefill) continue;
    for (int place = blockIdx.z; place < tile.rows; place += gridDim.z) {
      const int end = tile.first_position + place + 1;
      visit(Query{.token = tile.first_row + place,
                  .kv_head = kv_head,
                  .head = head,
                  .rows = rows,
                  .pages = op.page_table + tile.first_page,
                  .last_page = op.page_table[tile.first_page + (end - 1U) / kPageTokens],
                  .first_key = max(end - op.window, 0),
                  .end_key = end,
                  .is_settled = op.kind == StepKind::decode});
    }
  }
  wait_for_earlier_kernels();
}

// A warp's copies of whole rows of one head: a run from every `kStride` keys. Those that the query does not
// see become zeros, as their slots may hold NaN.
template <class T, int kDim, int kStride>
class RowStream {
  using Rows = RunRows<T, kDim>;
  static constexpr int kLanesInPage = kWave / kPagesInRun;
  static constexpr int kLanesInRow = std::min(Rows::kChunks, kLanesInPage);
  static constexpr int kStrip = kLanesInRow * Rows::kInChunk;  // Columns that a row's lanes take at a time.
  using RowShare = std::array<uint4, kDim / kStrip>;

 public:
  // `head` counts through the keys and then the values. Columns past its end become zeros too.
  __device__ RowStream(const Operands<T>& op, const Query& query, int head, int first_key)
      : query_(query),
        dim_(op.heads.dim),
        head_(cached_head(op.cache, dim_, 0, head, 0) + my_column()),
        page_elements_(op.cache.cols),
        key_(first_key + lane_index() / kLanesInPage * kPageTokens),
        page_(query.page_of(key_)) {}

  __device__ void start_copy(Rows& run) {
    const int place = lane_index() % kLanesInPage / kLanesInRow;
    const Place mine(lane_index() / kLanesInPage * kPageTokens + place, my_column());
    const auto target = run.from();
    const T* source = row_in(page_, place);
    const int stride = opaque(dim_);
    asm("" : "+l"(source));  // Or each row's address is worked out afresh.
#pragma unroll
    for (int row = 0; row < kPageTokens; row += kLanesInPage / kLanesInRow) {
#pragma unroll
      for (int done = 0; done < kDim; done += kStrip) {
        start_small_copy(target.address(mine, Place(row, done)), source + int64_t{row} * stride + done,
                         query_.sees(key_ + place + row) && has_column(done));
      }
    }
    key_ += kStride;
    page_ = query_.page_of(key_);
  }

  // The query's own row may have been copied before it was stored. These reread it into a landed run.
  __device__ RowShare load_newest() const {
    const T* source = row_in(query_.last_page, (query_.end_key - 1U) % kPageTokens);
    RowShare share{};
#pragma unroll
    for (int done = 0; done < kDim; done += kStrip) {
      if (has_column(done)) share[done / kStrip] = __ldcg(reinterpret_cast<const uint4*>(source + done));
    }
    return share;
  }

  __device__ void put_newest(Rows& run, const RowShare& share) const {
    __syncwarp();
    if (lane_index() >= kLanesInRow) return;
#pragma unroll
    for (int done = 0; done < kDim; done += kStrip)
      run.at((query_.end_key - 1U) % kRunKeys, my_column() + done) = share[done / kStrip];
  }

 private:
  __device__ static int my_column() { return lane_index() % kLanesInRow * Rows::kInChunk; }
  __device__ bool has_column(int done) const { return my_column() + done < dim_; }
  __device__ const T* row_in(int page, int place) const {
    return head_ + int64_t{page} * page_elements_ + place * dim_;
  }

  const Query& query_;
  int dim_;
  const T* head_;
  int page_elements_;
  int key_;
  int page_;
};

// A product has sixteen rows and the query heads fill eight, so the lower eight hold the second half of their
// columns.
template <int kDim>
using FoldedQuery = Fragments<2 * kRows, kDim / 2>;

// FP8 keys reach a lane as four neighbouring columns of each sixteen, so the query follows suit. On a Hopper
// that changes no bit, as a product sums its sixteen terms at once. Earlier cards sum them by eights, so
// mma.cu permutes its columns likewise.
template <class T, int kDim>
__device__ __forceinline__ FoldedQuery<kDim> load_query(const Operands<T>& op, const Query& mine) {
  constexpr int kSteps = kDim / 2 / 16;
  const int dim = op.heads.dim;
  const Bf16* row = op.queries[mine.token] + mine.head * dim;
  FoldedQuery<kDim> query{};
  const auto* pairs = reinterpret_cast<const uint32_t*>(row) + lane_index() % 4 * (kIsFp8<T> ? 2 : 1);
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k) {
    uint32_t* words = query.words[0][k % kSteps] + k / kSteps;
    if (16 * k < dim) words[0] = pairs[8 * k];
    if (16 * k + 8 < dim) words[2] = pairs[8 * k + (kIsFp8<T> ? 1 : 4)];
  }
  return query;
}

// Leaves the scores in the upper rows. Half way along the head, the sums move to the rows that hold the rest
// of the query, so each is still one chain in order.
template <class T, int kDim>
__device__ __forceinline__ WarpTile<16, kRunKeys> score_run(const FoldedQuery<kDim>& query,
                                                            RunRows<T, kDim>& keys) {
  WarpTile<16, kRunKeys> scores{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (kIsFp8<T>) {
      const auto rows = keys.from(0, half * kDim / 2);
#pragma unroll
      for (int k = 0; k < kDim / 2 / 16; ++k) {
        uint32_t codes[4];
        load_fragments(codes, rows.address(Place(lane_index(), 0), Place(0, 16 * k)));
#pragma unroll
        for (int n = 0; n < 4; ++n)
          add_half_block(scores, 0, n, query.words[0][k],
                         {widen_fp8<0, 1>(codes[n]), widen_fp8<2, 3>(codes[n])});
      }
    } else {
      add_products<Bf16, kDim / 2, false>(scores, left_in_registers(query), keys.from(0, half * kDim / 2));
    }
#pragma unroll
    for (int j = 0; j < scores.kMyCols; ++j) scores.values[1 - half][j] = scores.values[half][j];
  }
  return scores;
}

// Masks the scores of the keys from `first_key` on, and gives each row's largest.
__device__ __forceinline__ float largest_seen(WarpTile<16, kRunKeys>& scores, const Query& query,
                                              int first_key) {
  float largest = -INFINITY;
#pragma unroll
  for (int j = 0; j < scores.kMyCols; ++j) {
    if (!query.sees(first_key + scores.col(j))) scores.values[0][j] = -INFINITY;
    largest = fmaxf(largest, scores.values[0][j]);
  }
  return wave_reduce<Scores::kLanesInRow>(largest, Max{});
}

// A lane's share of a run's weights.
struct LaneWeights {
  uint4 pairs;
  float sum;

  __device__ __forceinline__ LaneWeights(const OnlineSoftmax<1>& softmax, float* scores, float largest)
      : sum(softmax.weigh_run(scores, largest)) {
    pairs = {pack_bf16(scores[0], scores[1]), pack_bf16(scores[2], scores[3]),
             pack_bf16(scores[4], scores[5]), pack_bf16(scores[6], scores[7])};
  }
};

// The values are the left operand, so `mixed` has a row for each of their columns and a column for each query
// head. FP8 values reach a lane as two neighbours: of each slab, the even columns come first.
template <class T, class Mixed, class Values>
__device__ __forceinline__ void mix_run(Mixed& mixed, const uint4& weights, Values& values,
                                        int first_column) {
  const uint2 right[] = {{weights.x, weights.y}, {weights.z, weights.w}};
  const int lane = lane_index();
#pragma unroll
  for (int m = 0; m < Mixed::kMyRows / 2; ++m) {
    const int column = first_column + kSlab * m;
    uint32_t left[4];
    if (kIsFp8<T>) load_transposed_fragments(left, shared_address(&values.at(lane, column)));
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if constexpr (kIsFp8<T>) {
        add_half_block(mixed, m, 0,
                       {widen_fp8<0, 2>(left[2 * k]), widen_fp8<1, 3>(left[2 * k]),
                        widen_fp8<0, 2>(left[2 * k + 1]), widen_fp8<1, 3>(left[2 * k + 1])},
                       right[k]);
      } else {
        load_transposed_fragments(
            left, shared_address(&values.at(16 * k + lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8)));
        add_half_block(mixed, m, 0, left, right[k]);
      }
    }
  }
}

template <class T, class Mixed, class Values, int kRuns>
__device__ __forceinline__ void mix_block(Mixed& mixed, OnlineSoftmax<1>& softmax, const BlockStep& step,
                                          RunWeights weights, Values (&values)[kRuns], int first_column) {
  mixed.for_each([&](float& value, int, int j) { value *= step.decays[mixed.col(j)]; });
#pragma unroll
  for (int run = 0; run < kRuns; ++run)
    mix_run<T>(mixed, weights.from(run).my_pairs(), values[run], first_column);
  softmax.raise(0, step.largest[Scores::row(0)]);
  softmax.add_runs(0, each<kRuns>([&](int run) { return weights.from(run).my_sum(); }));
}

template <class T, class Mixed>
__device__ __forceinline__ void write_output(const Operands<T>& op, const Query& query,
                                             const OnlineSoftmax<1>& softmax, const Mixed& mixed, float sink,
                                             int first_column) {
  WarpTile<16, 8> factors{{{1}}};
  softmax.finish(
      factors, [&](int) { return sink; },
      [&](int, float log_sum) {
        if (op.log_sums && query.exists() && first_column == 0)
          op.log_sums[query.token][query.head] = log_sum;
      });
#pragma unroll
  for (int j = 0; j < mixed.kMyCols; ++j) {
    const int source = mixed.col(j) * Scores::kLanesInRow;
    const float factor = __shfl_sync(~0U, factors.values[0][0], source);
    const int head = __shfl_sync(~0U, query.exists() ? query.head : -1, source);
    if (head < 0) continue;
    Bf16* out = op.out[query.token] + head * op.heads.dim + first_column;
#pragma unroll
    for (int i = 0; i < mixed.kMyRows; ++i) {
      const int column = kIsFp8<T> ? i / 2 * kSlab + 2 * mixed.row(0) + i % 2 : mixed.row(i);
      if (first_column + column < op.heads.dim) out[column] = Bf16(mixed.values[i][j] * factor);
    }
  }
}

// Calls build(T, dimension) for an op's cache, and the first of these sizes that holds a head.
template <int... kDims, class Build>
Kernel for_cache(const Attention& op, const Build& build) {
  return for_padded_dim<kDims...>(op.heads, [&](auto dim) {
    return op.cache.dtype == DType::fp8 ? build(Fp8{}, dim) : build(Bf16{}, dim);
  });
}

// The thread blocks among which split.cu divides one team's keys. No cluster has more than 16.
constexpr int cluster_for(int padded_dim) { return std::min(padded_dim / kSlab, 16); }

Kernel prepare_split_attention(const Device& device, const Attention& op);

}  // namespace tonic::gpu::decoding
