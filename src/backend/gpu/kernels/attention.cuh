#pragma once

// An AttentionProblem, as every attention kernel receives it.

#include "backend/gpu/kernels/attention_problem.h"
#include "backend/gpu/pages.cuh"

namespace tonic::gpu {

constexpr float kLog2E = 1.4426950408889634F;

// Calls build(std::integral_constant) for the first of these sizes that holds a head. Kernels pad the rest.
template <int kDim, int... kWider, class Build>
auto for_padded_dim(const Heads& heads, const Build& build) {
  if constexpr (sizeof...(kWider) > 0) {
    if (heads.dim > kDim) return for_padded_dim<kWider...>(heads, build);
  }
  return build(std::integral_constant<int, kDim>{});
}

template <class T, int kDim>
struct HeadType {};

// Likewise, but calls build(HeadType<T, kDim>), where T is the problem's 16-bit type.
template <int... kDims, class Build>
void for_head_type(const AttentionProblem& problem, const Build& build) {
  for_padded_dim<kDims...>(problem.heads, [&]<int kDim>(std::integral_constant<int, kDim>) {
    problem.out.dtype == DType::f16 ? build(HeadType<F16, kDim>{}) : build(HeadType<Bf16, kDim>{});
  });
}

// One head of some consecutive tokens in one sequence.
template <class T>
struct HeadRows {
  const T* first;
  int64_t stride;

  __device__ const T* operator[](int token) const { return first + token * stride; }
};

template <class T>
struct HeadView {
  const T* data;
  HeadLayout layout;

  HeadView(const HeadTensor& heads) : data(heads.tensor.data<T>()), layout(heads.layout) {}

  __device__ const T* at(unsigned row, int head) const {
    const unsigned length = layout.length;
    return data + row / length * layout.sequence + row % length * layout.token + head * layout.head;
  }

  __device__ HeadRows<T> from(int row, int head) const { return {at(row, head), layout.token}; }
};

// The tiles of the queries, or of the keys. A sequence's are consecutive, with its latest first.
class TileList {
 public:
  TileList(const AttentionProblem& problem, const HeadTensor& side)
      : listed_(problem.tiles.data<Tile>()),
        listed_count_(problem.tile_count.data<int32_t>()),
        sequences_(problem.sequences),
        length_(problem.tiles ? 0 : side.rows / problem.sequences),
        end_position_(problem.tiles ? 0 : problem.k.rows / problem.sequences),
        skips_single_rows_(problem.skips_single_rows) {}

  __device__ int count() const {
    if (listed_ == nullptr) return sequences_ * tiles_in_each();
    int end = *listed_count_;
    for (int first = 0; skips_single_rows_ && first < end;) {
      const int middle = (first + end) / 2;
      listed_[middle].rows > 1 ? first = middle + 1 : end = middle;
    }
    return end;
  }

  __device__ Tile operator[](unsigned index) const {
    if (listed_ != nullptr) return listed_[index];
    const int done = (tiles_in_each() - 1 - index % tiles_in_each()) * Tile::kRows;
    return {static_cast<int>(index / tiles_in_each()) * length_ + done, min(length_ - done, Tile::kRows),
            end_position_ - length_ + done, end_position_};
  }

  // How many of a sequence's positions come before this side's first.
  __device__ int lead() const { return end_position_ - length_; }

  // Which sequence, counting from zero, when they are of one size.
  __device__ int sequence_of(const Tile& tile) const { return tile.first_row / length_; }

  // The grid's y axis strides through the list, whose length may be known only on the device.
  template <class Visit>
  __device__ __forceinline__ void for_mine(Visit visit) const {
    for (int index = blockIdx.y, end = count(); index < end; index += gridDim.y) visit((*this)[index]);
  }

 private:
  __device__ unsigned tiles_in_each() const { return (length_ + Tile::kRows - 1U) / Tile::kRows; }

  const Tile* listed_;
  const int32_t* listed_count_;
  int sequences_;
  int length_;
  int end_position_;
  bool skips_single_rows_;
};

// The tile of keys that is as far from its sequence's start as this one is from the end. Under a causal mask
// the earliest keys cost most, as the latest queries do, so this puts the cheap work last for keys too.
__device__ __forceinline__ Tile mirrored(const Tile& tile) {
  const int first = (tile.end_position - 1) / Tile::kRows * Tile::kRows - tile.first_position;
  return {tile.first_row - tile.first_position + first, min(tile.end_position - first, Tile::kRows), first,
          tile.end_position};
}

// Up to `count` of a tile's rows, from a place on. Past the tile's end, `rows` is not positive.
__device__ __forceinline__ Tile part_of(Tile tile, int place, int count) {
  tile.first_row += place;
  tile.first_position += place;
  tile.rows = min(tile.rows - place, count);
  return tile;
}

// The grid's height. Without a cache the list may be as long as the batch, but seldom is: allow for full
// tiles.
inline int64_t tiles_in_grid(const AttentionProblem& problem, const HeadTensor& side) {
  constexpr int64_t kTallestGrid = 65535;
  const int64_t tiles = std::max(ceil_div(side.rows, Tile::kRows), problem.sequences);
  return std::min(problem.cache ? problem.tiles.rows : tiles, kTallestGrid);
}

// The positions from `first` up to `end`.
struct Span {
  int first;
  int end;

  __device__ int count() const { return max(end - first, 0); }
};

// A query sees the keys from `behind` positions before its own to `ahead` after it.
struct Sight {
  static constexpr int kEndless = 1 << 29;

  int behind;
  int ahead;

  Sight(bool causal, int window)
      : behind(window > 0 ? std::min(window - 1, int{kEndless}) : kEndless), ahead(causal ? 0 : behind) {}
};

// Where attention finds one sequence's keys and values for one KV head: in the batch, or in pages.
template <class T>
class KeysAndValues {
 public:
  __device__ KeysAndValues(HeadRows<T> keys, HeadRows<T> values) : keys_(keys), values_(values) {}

  __device__ KeysAndValues(Matrix<T> cache, const int32_t* pages, const Heads& heads, int kv_head)
      : keys_{cached_head(cache, heads.dim, 0, kv_head, 0), cache.cols},
        values_{cached_head(cache, heads.dim, 0, heads.kv + kv_head, 0), cache.cols},
        pages_(pages),
        dim_(heads.dim) {}

  __device__ const T* key(int position) const { return find(keys_, position); }
  __device__ const T* value(int position) const { return find(values_, position); }

  // The rows from a position on, as far as the end of its page.
  __device__ HeadRows<T> keys_from(int position) const { return {key(position), stride(keys_)}; }
  __device__ HeadRows<T> values_from(int position) const { return {value(position), stride(values_)}; }

 private:
  __device__ int64_t stride(const HeadRows<T>& rows) const { return pages_ == nullptr ? rows.stride : dim_; }

  __device__ const T* find(const HeadRows<T>& rows, unsigned position) const {
    if (pages_ == nullptr) return rows[position];
    return rows[pages_[position / kPageTokens]] + position % kPageTokens * dim_;
  }

  HeadRows<T> keys_;
  HeadRows<T> values_;
  const int32_t* pages_ = nullptr;
  int dim_ = 0;
};

template <class T>
struct AttentionOperands {
  HeadView<T> q;
  HeadView<T> k;
  HeadView<T> v;
  Matrix<T> cache;
  Matrix<Fp8> fp8_cache;
  const int32_t* page_table;
  const uint8_t* key_mask;
  const T* sinks;
  Matrix<T> out;
  Matrix<float> log_sums;
  TileList tiles;  // Of the queries.
  Heads heads;
  int group;                  // heads.group()
  uint32_t group_reciprocal;  // 2^31 / group, rounded up.
  float scale;
  Sight sight;

  explicit AttentionOperands(const AttentionProblem& problem)
      : q(problem.q),
        k(problem.k),
        v(problem.v),
        cache(problem.cache),
        fp8_cache(if_fp8(problem.cache)),
        page_table(problem.page_table.data<int32_t>()),
        key_mask(problem.key_mask.data<uint8_t>()),
        sinks(problem.sinks.data<T>()),
        out(problem.out),
        log_sums(problem.log_sums),
        tiles(problem, problem.q),
        heads(problem.heads),
        group(heads.group()),
        group_reciprocal(ceil_div(int64_t{1} << 31, group)),
        scale(problem.scale),
        sight(problem.causal, problem.window) {}

  // count / group, exact while count x group is below 2^31. A true division would cost far more.
  __device__ int per_group(uint32_t count) const { return uint64_t{group_reciprocal} * count >> 31; }

  // What `count` queries see, from a place in their tile on.
  __device__ Span keys_seen(const Tile& tile, int place, int count = 1) const {
    const int position = tile.first_position + place;
    return {max(position - sight.behind, 0), min(position + count + sight.ahead, tile.end_position)};
  }

  // The row of k and v that has position zero in these queries' sequence.
  __device__ int key_origin(const Tile& tile) const {
    return tiles.lead() == 0 ? tile.first_row - tile.first_position
                             : tiles.sequence_of(tile) * tile.end_position;
  }

  template <class Cached = T>
  __device__ KeysAndValues<Cached> keys_and_values(const Tile& tile, int kv_head) const {
    if constexpr (std::is_same_v<Cached, Fp8>) {
      return {fp8_cache, page_table + tile.first_page, heads, kv_head};
    } else {
      if (cache) return {cache, page_table + tile.first_page, heads, kv_head};
      return {k.from(key_origin(tile), kv_head), v.from(key_origin(tile), kv_head)};
    }
  }

  __device__ bool is_hidden(int key_row) const { return key_mask != nullptr && key_mask[key_row] == 0; }

  __device__ float sink(int head) const {
    return sinks == nullptr ? -INFINITY : static_cast<float>(sinks[head]);
  }
};

// What the gradient needs to know of a query besides its rows.
struct alignas(8) QueryStatistic {
  float shift;  // Its weights are exp2(score * scale * log2(e) + shift).
  float delta;  // d_out . out

  // A query that sees nothing has no weights.
  __device__ QueryStatistic(float log_sum, float delta)
      : shift(log_sum == -INFINITY ? log_sum : -log_sum * kLog2E), delta(delta) {}
};

// With weights P = exp(scale * Q K' - log_sums):
//   dS = P * (d_out V' - delta)      dQ = scale * dS K      dK = scale * dS' Q      dV = P' d_out
//
// The gradient is two kernels, so that each output has one writer and no sum needs atomics. The first owns
// queries. The second owns keys, and has the scores transposed.
template <class T>
struct AttentionGradOperands : AttentionOperands<T> {
  Matrix<T> d_out;
  Matrix<T> d_q;
  Matrix<T> d_k;
  Matrix<T> d_v;
  Matrix<QueryStatistic> statistics;
  TileList key_tiles;

  explicit AttentionGradOperands(const AttentionProblem& problem)
      : AttentionOperands<T>(problem),
        d_out(problem.d_out.tensor),
        d_q(problem.d_q),
        d_k(problem.d_k),
        d_v(problem.d_v),
        statistics(problem.statistics),
        key_tiles(problem, problem.k) {
    statistics.cols = d_out.rows;
  }

  // The positions of the queries that see any of `count` keys, from a place in their tile on.
  __device__ Span queries_seeing(const Tile& tile, int place, int count = 1) const {
    const int position = tile.first_position + place;
    return {max(position - this->sight.ahead, this->tiles.lead()),
            min(position + count + this->sight.behind, tile.end_position)};
  }

  // The row that a query at position zero has, or would have, in these keys' sequence.
  __device__ int query_origin(const Tile& tile) const {
    const int lead = this->tiles.lead();
    return tile.first_row - tile.first_position - (lead == 0 ? 0 : lead * (key_tiles.sequence_of(tile) + 1));
  }
};

}  // namespace tonic::gpu
