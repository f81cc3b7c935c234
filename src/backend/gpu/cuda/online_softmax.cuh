#pragma once

// The arithmetic that every tensor-core attention kernel shares, and so the reason that training, prefill and
// decode give the same bits.
//
// A row folds in its keys in blocks of kKeyBlock, counted from the start of the sequence, in order:
//
//   scores = q K'    softmax.weigh(scores)    softmax.decay(mixed)    mixed += bf16(scores) V
//
// A block that the row cannot see leaves its state exactly as it was, so it does not matter which rows share
// a warp. Kernels may split a block's scores by key and `mixed` by column, since neither splits a sum.

#include "backend/gpu/attention.cuh"
#include "backend/gpu/cuda/warp_tile.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {

constexpr int kKeyBlock = 128;
constexpr float kLog2E = 1.4426950408889634F;

using Scores = WarpTile<16, kKeyBlock>;

// The key blocks that a tile's queries see.
struct KeyBlocks {
  int first;
  int end;

  __device__ KeyBlocks(const AttentionOperands<Bf16>& op, const Tile& tile)
      : first(op.first_key(tile.first_position) / kKeyBlock),
        end((tile.first_position + tile.rows + kKeyBlock - 1) / kKeyBlock) {}
};

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Sets to -infinity each score outside its row's columns, which are the `count(row)` that end at `last(row)`.
template <class Tile, class Last, class Count>
__device__ __forceinline__ void mask(Tile& scores, Last last, Count count) {
#pragma unroll
  for (int i = 0; i < Tile::kMyRows; ++i) {
    const int my_last = last(Tile::row(i)) - Tile::col(0);
    const unsigned my_count = count(Tile::row(i));
#pragma unroll
    for (int j = 0; j < Tile::kMyCols; ++j) {
      if (static_cast<unsigned>(my_last - (j / 2 * 8 + j % 2)) >= my_count) scores.values[i][j] = -INFINITY;
    }
  }
}

// Masks a warp's queries, at rising positions position_of(row), against the keys from `first_key` on.
template <int kCols, class Position>
__device__ __forceinline__ void mask_keys(WarpTile<16, kCols>& scores, int first_key, int window,
                                          Position position_of) {
  if (first_key + kCols - 1 <= position_of(0) && position_of(15) - first_key < window) return;
  mask(
      scores, [&](int row) { return position_of(row) - first_key; }, [&](int) { return window; });
}

// For a tile's first 8 x kMyRows rows.
template <int kMyRows = Scores::kMyRows>
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float scale) : exponent_scale_(scale * kLog2E) {
    for (float& value : largest_) value = -1e30F;  // Finite, for a row that sees nothing in its first block.
  }

  // Turns scores into weights relative to the largest score so far.
  __device__ __forceinline__ void weigh(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      float even = largest_[i];
      float odd = largest_[i];
#pragma unroll
      for (int j = 0; j < Scores::kMyCols; j += 2) {
        even = fmaxf(even, scores.values[i][j]);
        odd = fmaxf(odd, scores.values[i][j + 1]);
      }
      const float largest = wave_reduce<Scores::kLanesInRow>(fmaxf(even, odd), Max{});
      decay_[i] = fast_exp2((largest_[i] - largest) * exponent_scale_);
      largest_[i] = largest;
    }
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      const float shift = -largest_[i] * exponent_scale_;
      float* weights = scores.values[i];
#pragma unroll
      for (float& score : scores.values[i]) score = fast_exp2(fmaf(score, exponent_scale_, shift));
      float even = weights[0];
      float odd = weights[1];
#pragma unroll
      for (int j = 2; j < Scores::kMyCols; j += 2) {
        even += weights[j];
        odd += weights[j + 1];
      }
      sums_[i] = fmaf(sums_[i], decay_[i], even + odd);
    }
  }

  // Brings what the earlier blocks mixed to the same footing.
  template <class Mixed>
  __device__ __forceinline__ void decay(Mixed& mixed) const {
    mixed.for_each([&](float& value, int i, int) {
      if (i < kMyRows) value *= decay_[i];
    });
  }

  // Divides by the denominators, which sink(row) joins, and calls report(row, ln denominator) from one lane
  // for each row.
  template <class Mixed, class Sink, class Report>
  __device__ __forceinline__ void finish(Mixed& mixed, Sink sink, Report report) const {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      const float own = largest_[i] * exponent_scale_;
      const float sunk = sink(Scores::row(i)) * kLog2E;
      const float top = fmaxf(own, sunk);
      const float decay = fast_exp2(own - top);
      const float sum = fmaf(wave_reduce<Scores::kLanesInRow>(sums_[i], Sum{}), decay, fast_exp2(sunk - top));
      const float factor = __fdividef(decay, sum);
#pragma unroll
      for (float& value : mixed.values[i]) value *= factor;
      if (Scores::col(0) == 0) report(Scores::row(i), (top + __log2f(sum)) * (1 / kLog2E));
    }
  }

 private:
  float exponent_scale_;
  float largest_[kMyRows];
  float decay_[kMyRows];
  float sums_[kMyRows] = {};  // Over this thread's columns only.
};

// The backward pass recomputes a weight from its score and its query's log_sum.
__device__ __forceinline__ float weight_of(float score, float scale, float log_sum) {
  return fast_exp2(fmaf(score, scale * kLog2E, -log_sum * kLog2E));
}

// The backward's second kernel has a row for each key and a column for each query. The first column's query
// is `lead` positions after the first row's key, and only `count` of the queries exist.
template <int kCols>
__device__ __forceinline__ void mask_queries(WarpTile<16, kCols>& scores, int lead, int count, int window) {
  if (lead >= 15 && lead + kCols <= window && count >= kCols) return;
  const auto last = [&](int key) { return min(key - lead + window, count) - 1; };
  mask(scores, last, [&](int key) { return max(last(key) - (key - lead) + 1, 0); });
}

// What that kernel needs to know of each query besides its rows.
template <int kCount>
struct QueryStatistics {
  float log_sums[kCount];
  float deltas[kCount];

  // Starts a cp.async of one query's, or of zeros from `count` on.
  __device__ __forceinline__ void start_copy(int query, const AttentionGradOperands<Bf16>& op,
                                             const float* all_deltas, int64_t first_row, int count,
                                             int head) {
    const int64_t at = (first_row + min(query, count - 1)) * op.heads.query + head;
    const int bytes = query < count ? 4 : 0;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(log_sums + query)),
                 "l"(op.log_sums.data + at), "r"(bytes));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(deltas + query)),
                 "l"(all_deltas + at), "r"(bytes));
  }
};

}  // namespace tonic::gpu
