#pragma once

// The arithmetic that every tensor-core attention kernel shares, and so the reason that training, prefill and
// decode give the same bits.
//
// A row folds in its keys in blocks, counted from the start of the sequence, in order:
//
//   scores = q K'    softmax.weigh(scores)    softmax.decay(mixed)    mixed += round(scores) V
//
// A block that the row cannot see leaves its state exactly as it was, so it does not matter which rows share
// a warp. Kernels may split a block's scores by key and `mixed` by column, since neither splits a sum.

#include "backend/gpu/cuda/ptx/warp_tile.cuh"
#include "backend/gpu/kernels/attention.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {

// The size of a block decides the bits, so it depends only on the family of kernels and the size to which
// heads are padded. mma.sync needs more rows in a warp than wgmma does to be fast, and so has the registers
// for fewer keys. A block of wide keys is limited by shared memory, to 32 KB.
constexpr int kMostWgmmaKeys = 128;
constexpr int kMostMmaKeys = 64;

constexpr int keys_in_block(int most, int dim) { return std::min(most, (16 << 10) / dim); }

template <int kDim>
constexpr int kWgmmaKeyBlock = keys_in_block(kMostWgmmaKeys, kDim);
template <int kDim>
constexpr int kMmaKeyBlock = keys_in_block(kMostMmaKeys, kDim);

// Of a head's columns, the most that a warp has the registers to sum for 16 rows.
constexpr int kMostColumns = 256;

// For where a lane's scores lie, which is the same in a tile of any width.
using Scores = WarpTile<16, kMostWgmmaKeys>;

// The blocks that hold some keys, and never none.
template <int kBlock>
__device__ __forceinline__ Span blocks_of(const Span& keys) {
  const int first = keys.first / kBlock;
  return {first, max((keys.end + kBlock - 1) / kBlock, first + 1)};
}

// A bit for each of this thread's columns that come before `column`.
__device__ __forceinline__ uint32_t my_columns_before(int column) {
  const int ahead = max(column - Scores::col(0), 0);
  return __funnelshift_lc(~0U, 0, ahead / 8 * 2 + min(ahead % 8, 2));
}

// Column c of the scores has position first + c. Sets to -infinity those outside seen(row).
template <class Tile, class Seen>
__device__ __forceinline__ void mask(Tile& scores, int first, Seen seen) {
#pragma unroll
  for (int i = 0; i < Tile::kMyRows; ++i) {
    const Span span = seen(Tile::row(i));
    const uint32_t kept = my_columns_before(span.end - first) & ~my_columns_before(span.first - first);
#pragma unroll
    for (int j = 0; j < Tile::kMyCols; ++j) {
      if ((kept & 1U << j) == 0) scores.values[i][j] = -INFINITY;
    }
  }
}

// The same for spans that never fall from row to row, which lets most blocks pass untouched.
template <int kRows, int kCols, class Seen>
__device__ __forceinline__ void mask_edges(WarpTile<kRows, kCols>& scores, int first, Seen seen) {
  if (first < seen(kRows - 1).first || first + kCols > seen(0).end) mask(scores, first, seen);
}

// Masks a block of keys for a warp's queries, which are at place_of(row) in their tile.
template <int kRows, int kCols, class T, class Place>
__device__ __forceinline__ void mask_keys(WarpTile<kRows, kCols>& scores, const AttentionOperands<T>& op,
                                          const Tile& tile, int first_key, Place place_of) {
  mask_edges(scores, first_key, [&](int row) { return op.keys_seen(tile, place_of(row)); });
  if (op.key_mask == nullptr) return;
  const uint8_t* shown = op.key_mask + op.key_origin(tile);
#pragma unroll
  for (int word = 0; word * kWave < kCols; ++word) {
    const int key = min(first_key + word * kWave + lane_index(), tile.end_position - 1);
    const unsigned hidden = __ballot_sync(~0U, shown[key] == 0) >> scores.col(0);
    scores.for_each([&](float& score, int, int j) {
      if (j / 8 == word && (hidden >> (j % 8 / 2 * 8 + j % 2) & 1) != 0) score = -INFINITY;
    });
  }
}

// A block's weights are summed in runs of this many keys.
constexpr int kRunKeys = 32;

constexpr float kLowestScore = -1e30F;  // Finite, for a row that sees nothing in its first block.

// For a tile's first 8 x kMyRows rows.
template <int kMyRows = Scores::kMyRows>
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float scale) : exponent_scale_(scale * kLog2E) {
    for (float& value : largest_) value = kLowestScore;
  }

  // Turns scores into weights relative to the largest score so far.
  template <class Block>
  __device__ __forceinline__ void weigh(Block& scores) {
    raise(scores);
    scores = exponents_of(scores);
    exponentiate(scores, [](int) {});
  }

  // The steps of weigh(), for a kernel that has other work between them.
  template <class Block>
  __device__ __forceinline__ void raise(const Block& scores) {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      float even = largest_[i];
      float odd = largest_[i];
#pragma unroll
      for (int j = 0; j < Block::kMyCols; j += 2) {
        even = fmaxf(even, scores.values[i][j]);
        odd = fmaxf(odd, scores.values[i][j + 1]);
      }
      raise(i, wave_reduce<Scores::kLanesInRow>(fmaxf(even, odd), Max{}));
    }
  }

  template <class Block>
  __device__ __forceinline__ Block exponents_of(Block scores) const {
    scores.for_each([&](float& score, int i, int) {
      if (i < kMyRows) score = exponent_of(score, largest_[i]);
    });
    return scores;
  }

  // Calls use(run) as each run's weights are ready.
  template <class Block, class Use>
  __device__ __forceinline__ void exponentiate(Block& exponents, Use use) {
    constexpr int kRuns = Block::kMyCols / kMyInRun;
    Floats<kRuns> runs[kMyRows];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) runs[i][run] = exponentiate_run(exponents.values[i] + run * kMyInRun);
      use(run);
    }
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) add_runs(i, runs[i]);
  }

  // Finer steps, for warps that share a block. This one weighs a lane's scores in one run and sums them.
  __device__ __forceinline__ float weigh_run(float* scores, float largest) const {
#pragma unroll
    for (int j = 0; j < kMyInRun; ++j) scores[j] = exponent_of(scores[j], largest);
    return exponentiate_run(scores);
  }

  __device__ __forceinline__ void raise(int i, float largest) {
    decay_[i] = fast_exp2((largest_[i] - largest) * exponent_scale_);
    largest_[i] = largest;
  }

  __device__ float decay_of(int i) const { return decay_[i]; }

  __device__ __forceinline__ void add_runs(int i, const Floats<1>& run) {
    sums_[i] = fmaf(sums_[i], decay_[i], run[0]);
  }

  __device__ __forceinline__ void add_runs(int i, const Floats<2>& runs) {
    add_runs(i, Floats<1>{runs[0] + runs[1]});
  }

  __device__ __forceinline__ void add_runs(int i, const Floats<4>& runs) {
    add_runs(i, Floats<2>{runs[0] + runs[1], runs[2] + runs[3]});
  }

  // Brings what the earlier blocks mixed to the same footing.
  template <class Mixed>
  __device__ __forceinline__ void decay(Mixed& mixed) const {
    mixed.for_each([&](float& value, int i, int) {
      if (i < kMyRows) value *= decay_[i];
    });
  }

  // Divides by the denominators, which sink(row) joins. One lane per row calls report(row, ln denominator).
  template <class Mixed, class Sink, class Report>
  __device__ __forceinline__ void finish(Mixed& mixed, Sink sink, Report report) const {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
      const float own = largest_[i] * exponent_scale_;
      const float sunk = sink(Scores::row(i)) * kLog2E;
      const float top = fmaxf(own, sunk);
      const float decay = fast_exp2(own - top);
      const float sum = fmaf(wave_reduce<Scores::kLanesInRow>(sums_[i], Sum{}), decay, fast_exp2(sunk - top));
      const float factor = sum == 0 ? 0 : __fdividef(decay, sum);
#pragma unroll
      for (float& value : mixed.values[i]) value *= factor;
      if (Scores::col(0) == 0) report(Scores::row(i), (top + __log2f(sum)) * (1 / kLog2E));
    }
  }

 private:
  static constexpr int kMyInRun = kRunKeys / Scores::kLanesInRow;

  __device__ float exponent_of(float score, float largest) const {
    return fmaf(score, exponent_scale_, -largest * exponent_scale_);
  }

  __device__ __forceinline__ static float exponentiate_run(float* exponents) {
    float sum = exponents[0] = fast_exp2(exponents[0]);
#pragma unroll
    for (int j = 1; j < kMyInRun; ++j) sum += exponents[j] = fast_exp2(exponents[j]);
    return sum;
  }

  float exponent_scale_;
  float largest_[kMyRows];
  float decay_[kMyRows];
  float sums_[kMyRows] = {};  // Over this thread's columns only.
};

}  // namespace tonic::gpu
