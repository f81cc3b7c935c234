#pragma once

// Attention with a running softmax, in float.
//
// A task takes a tile's queries for some heads that share a key head. It stages the keys and values a block
// at a time, from the batch or from pages, and after that the two are indistinguishable. Blocks start at
// multiples of kKeyBlock in the sequence, and a key that a query cannot see adds exactly zero, so a query
// goes through the same arithmetic alone, when decoding, as in any tile.

#include <cmath>

#include "backend/cpu/simd/pages.h"
#include "backend/cpu/simd/staging.h"
#include "backend/cpu/simd/tiles.h"
#include "ops/op.h"

namespace tonic::cpu::TONIC_ISA {

constexpr int64_t kKeyBlock = 128;
static_assert(kKeyBlock % kPageTokens == 0 && kPageTokens % kLanes == 0);

// sums = rows x block, or sums += rows x block, on staged floats.
TONIC_INLINE void multiply(View<float> rows, View<float> block, Extent extent, View<float> sums,
                           Start start) {
  multiply(Left<float>{rows.data, rows.stride}, Right<float>{block.data, block.stride}, extent, sums, start);
}

// One query's softmax over the keys so far.
struct RunningSoftmax {
  Floats sums{};  // Of e^(score - peak). Key k goes to lane k % kLanes.
  float peak = -kInfinity;

  // Turns a block's dot products into weights, of which those from `visible` up to `width` are zero. Returns
  // the factor by which earlier weights have shrunk.
  TONIC_INLINE float absorb(float* scores, int64_t visible, int64_t width, float scale) {
    Floats peaks = splat(peak);
    for (int64_t key = 0; key < width; key += kLanes) {
      const Floats score = first_lanes(load(scores + key) * scale, visible - key, -kInfinity);
      store(scores + key, score);
      peaks = max(score, peaks);
    }
    const float old_peak = std::exchange(peak, max_of(peaks));
    const float shrink = peak == old_peak ? 1 : exp(splat(old_peak - peak))[0];

    const Floats shift = splat(peak);
    Floats total = sums * shrink;
    for (int64_t key = 0; key < width; key += kLanes) {
      const Floats weight = exp(load(scores + key) - shift);
      store(scores + key, weight);
      total += weight;
    }
    sums = total;
    return shrink;
  }
};

// A task's queries are numbered by token and then by head, so that neighbours see much the same keys.
template <class T>
struct AttentionTask {
  const Attention& op;
  Tile tile;
  int first_head;
  int heads;

  View<float> queries;  // [query][dim]
  View<float> mixed;    // [query][dim]: the weighted sum of the values.
  RunningSoftmax* softmaxes;
  View<float> keys;    // [dim][key]
  View<float> values;  // [key][dim]
  View<float> scores;  // [query of a band][key]

  void run() const {
    const int64_t dim = op.heads.dim;
    for (int token = 0; token < tile.rows; ++token) {
      const View<T> source{row_of<T>(op.qkv, tile.first_row + token) + first_head * dim, dim};
      stage(source, heads, dim, queries.from(token * heads, 0));
    }
    const int count = tile.rows * heads;
    for (int query = 0; query < count; ++query) softmaxes[query] = {};

    const int64_t end = tile.first_position + tile.rows;
    for (int64_t first_key = 0; first_key < end; first_key += kKeyBlock) {
      stage_block(first_key, std::min(kKeyBlock, end - first_key));
      const int first_query = std::max<int64_t>(first_key - tile.first_position, 0) * heads;
      for (int query = first_query; query < count; query += kTileRows) {
        attend(query, std::min(kTileRows, count - query), first_key);
      }
    }
    for (int query = 0; query < count; ++query) finish(query);
  }

  void stage_block(int64_t first_key, int64_t count) const {
    const int64_t dim = op.heads.dim;
    const int64_t kv_head = first_head / op.heads.group();
    if (!op.cache) {
      const View<T> source = view_of<T>(op.qkv).from(tile.first_row - tile.first_position + first_key,
                                                     op.heads.q_width() + kv_head * dim);
      stage_transposed(source, count, dim, keys);
      stage(source.from(0, op.heads.kv_width()), count, dim, values);
      return;
    }
    const int32_t* pages = row_of<int32_t>(op.page_table, tile.sequence) + first_key / kPageTokens;
    for (int64_t key = 0; key < count; key += kPageTokens) {
      const PageOfHead<T> page = page_of<T>(op.cache, op.heads, pages[key / kPageTokens], kv_head);
      stage(page.keys, dim, kPageTokens, keys.from(0, key));
      stage(page.values, std::min<int64_t>(kPageTokens, count - key), dim, values.from(key, 0));
    }
  }

  // Takes a band of queries through the staged block.
  void attend(int first_query, int count, int64_t first_key) const {
    const int64_t dim = op.heads.dim;
    const auto visible_to = [&](int query) {
      return std::min(kKeyBlock, tile.first_position + query / heads + 1 - first_key);
    };
    const int64_t width = visible_to(first_query + count - 1);
    const bool is_first = first_key == 0;

    multiply(queries.from(first_query, 0), keys, {count, width, dim}, scores, Start::from_zero);
    for (int query = first_query; query < first_query + count; ++query) {
      const float shrink =
          softmaxes[query].absorb(scores[query - first_query], visible_to(query), width, op.scale);
      if (is_first || shrink == 1) continue;
      for (int64_t i = 0; i < dim; i += kLanes) store(mixed[query] + i, load(mixed[query] + i) * shrink);
    }
    multiply(scores, values, {count, dim, width}, mixed.from(first_query, 0),
             is_first ? Start::from_zero : Start::from_sums);
  }

  void finish(int query) const {
    const int64_t dim = op.heads.dim;
    const int64_t row = tile.first_row + query / heads;
    const int64_t head = first_head + query % heads;
    const float sum = sum_of(softmaxes[query].sums);
    const Floats inverse = splat(1 / sum);
    T* out = row_of<T>(op.out, row) + head * dim;
    for (int64_t i = 0; i < dim; i += kLanes) {
      // Adding zero hides the one trace that unseen keys can leave, the sign of a zero.
      store(out + i, load(mixed[query] + i) * inverse + 0.0F, dim - i);
    }
    if (op.log_sums) row_of<float>(op.log_sums, row)[head] = softmaxes[query].peak + logf(sum);
  }
};

template <class T>
void run(const Attention& op, Job& job) {
  constexpr int kMaxTaskHeads = 8;
  const int group = op.heads.group();
  const int64_t dim = op.heads.dim;
  const int64_t most_queries = std::min<int64_t>(Tile::kRows, op.out.rows) * std::min(group, kMaxTaskHeads);
  const auto queries = job.per_worker<float>(most_queries, dim);
  const auto mixed = job.per_worker<float>(most_queries, dim);
  const auto softmaxes = job.per_worker<RunningSoftmax>(1, most_queries);
  const auto keys = job.per_worker<float>(round_up(dim, kLanes), staggered<float>(kKeyBlock));
  const auto values = job.per_worker<float>(kKeyBlock, staggered<float>(dim));
  const auto scores = job.per_worker<float>(kTileRows, kKeyBlock);
  if (job.is_rehearsal()) return;

  // Heads share a task, and so the staging, as far as that leaves work for every thread.
  const int64_t tiles = *op.tile_count.data<int32_t>();
  int heads = std::min(group, kMaxTaskHeads);
  while (heads > 1 && (group % heads != 0 || tiles * op.heads.query < heads * job.threads())) --heads;

  const int64_t tasks_in_tile = op.heads.query / heads;
  job.for_each(tiles * tasks_in_tile, [&](int64_t task, int worker) {
    AttentionTask<T>{.op = op,
                     .tile = op.tiles.data<Tile>()[task / tasks_in_tile],
                     .first_head = static_cast<int>(task % tasks_in_tile) * heads,
                     .heads = heads,
                     .queries = queries[worker],
                     .mixed = mixed[worker],
                     .softmaxes = softmaxes[worker].data,
                     .keys = keys[worker],
                     .values = values[worker],
                     .scores = scores[worker]}
        .run();
  });
}

}  // namespace tonic::cpu::TONIC_ISA
